"""`alloclab ARGS`: Hydra overrides, or one of the commands below with its own arguments."""

from __future__ import annotations

import importlib
import signal
import sys

from ..devices import DeviceError
from .errors import BadInput, storage_failure
from .imports import without_collection
from .reports.terminal import say

_COMMANDS = ("ui", "explain", "fit", "report")


def main() -> None:
    arguments, module = sys.argv[1:], "run"
    if arguments and arguments[0] in _COMMANDS:
        module, *arguments = arguments
    try:
        with without_collection():
            command = importlib.import_module(f".commands.{module}", __package__)
        sys.exit(command.main(arguments))
    except (BadInput, DeviceError) as error:
        say(("error: ", "bold red"), str(error), stderr=True)
        sys.exit(2)
    except OSError as error:
        if (message := storage_failure(error)) is None:
            raise
        say(("error: ", "bold red"), message, stderr=True)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
