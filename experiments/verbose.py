"""`-v`: what alloclab starts and decides, on standard error."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

FLAGS = ("-v", "--verbose")
HELP = "log what each stage starts and decides, on standard error"


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from .reports.terminal import printable  # only now, since `exec` must start quickly

        # While the progress line is shown, it replaces `sys.stderr` with a stream that prints above it.
        print(printable(self.format(record)), file=sys.stderr)


@contextmanager
def logging_if_asked(arguments: Sequence[str]) -> Iterator[list[str]]:
    """Yields the arguments without the flag. One that follows `--` is the job's, and stays."""
    ours = arguments[: arguments.index("--")] if "--" in arguments else arguments
    logger, handler = logging.getLogger("alloclab"), _ToStderr()
    level = logger.level
    if any(each in FLAGS for each in ours):
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    try:
        yield [*(each for each in ours if each not in FLAGS), *arguments[len(ours) :]]
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
