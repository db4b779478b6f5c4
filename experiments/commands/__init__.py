"""One module for each command of the command line. They run in the parent."""

# Without one of these, `run` takes the arguments.
COMMANDS = ("explain", "fit", "diff", "check", "exec", "contract", "report", "ui")
