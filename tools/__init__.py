"""What only developers run. It is not installed."""
