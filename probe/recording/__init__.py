"""Records every allocation and free of the running program."""
