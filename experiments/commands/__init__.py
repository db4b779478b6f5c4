"""One module for each command of the command line. They run in the parent."""

COMMANDS = ("explain", "fit", "diff", "check", "report", "ui")  # without one, `run` takes the arguments
