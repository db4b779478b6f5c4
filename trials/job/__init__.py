"""Runs the user's own job with the probe in it, and reads what the probe left."""
