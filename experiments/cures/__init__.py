"""What is said of levers and cures."""
