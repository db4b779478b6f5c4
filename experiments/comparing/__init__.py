"""Two runs side by side, for `diff` and `check`."""
