"""What runs inside a job. It needs only the standard library and torch, and only records."""
