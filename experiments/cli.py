"""`alloclab ARGS`: Hydra overrides, or one of the commands below with its own arguments.

It imports next to nothing before `main` has begun, so that Ctrl-C is quiet from the start.
"""

from __future__ import annotations

import importlib
import io
import os
import signal
import sys

from .commands import COMMANDS


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # the locale may have only ASCII
    try:
        code = _run(sys.argv[1:])
        sys.stdout.flush()
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would try again as it ends
        code = 128 + signal.SIGPIPE
    sys.exit(code)


def _run(arguments: list[str]) -> int:
    module = arguments.pop(0) if arguments and arguments[0] in COMMANDS else "run"
    # Raised inside an import, KeyboardInterrupt can come out as any error. Nothing needs cleaning up yet.
    handler = signal.signal(signal.SIGINT, lambda number, _: os._exit(128 + number))
    from ..devices import DeviceError
    from ..trials.errors import BadInput, storage_failure
    from ..trials.imports import without_collection
    from .verbose import logging_if_asked

    with without_collection():
        command = importlib.import_module(f".commands.{module}", __package__)
    signal.signal(signal.SIGINT, handler)
    try:
        with logging_if_asked(arguments) as rest:
            return command.main(rest)
    except (BadInput, DeviceError) as error:
        message = str(error)
    except OSError as error:
        if (message := storage_failure(error)) is None:
            raise
    from .reports.terminal import say  # only now, since `exec` must start quickly

    say(("error: ", "bold red"), message, stderr=True)
    return 2
