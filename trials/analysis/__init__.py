"""Makes figures and findings of what the probe recorded."""
