"""What runs inside a stage's process, and inside the processes of a user's script."""
