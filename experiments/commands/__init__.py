"""One module for each command of the command line. They run in the parent."""

COMMANDS = ("explain", "fit", "diff", "check", "contract", "report", "ui")  # without one, `run` takes the arguments
