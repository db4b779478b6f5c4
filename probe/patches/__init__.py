"""What a worker replaces in torch."""
