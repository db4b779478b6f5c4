"""Finds what could overturn a verdict on the virtual GPU: guessed values that steer, and the cycle collector."""
