"""Finds the line of the user's code that made a request, in the traceback before its message."""

from __future__ import annotations

import re

from .log_text import Message, squeezed_phrase, unprefixed

_FRAME = re.compile(r'File\\?"([^"]{1,400}\.(?:py|ipynb))\\?",line(\d{1,7}),in')  # JSON escapes the quotes
_INSTALLED = re.compile(r"(site|dist)-packages|lib.python\d", re.IGNORECASE)
_MOST_FRAMES = 1000  # distinct ones, of the user's own
_WHITE_SPACE = dict.fromkeys(range(ord(" ") + 1))


class RequestLines:
    """A squeezed log has lost the capitals and underscores of its files' names, so they are taken from the text."""

    def __init__(self, text: str) -> None:
        frames = dict.fromkeys(_FRAME.findall(unprefixed(text).translate(_WHITE_SPACE)))
        own = [(file, number) for file, number in frames if not _INSTALLED.search(file)]
        self._lines = {
            squeezed_phrase(f"File{file},line{number},in"): "/".join(re.split(r"[/\\]+", file)[-2:]) + f":{number}"
            for file, number in own[-_MOST_FRAMES:]
        }

    def of(self, message: Message) -> str | None:
        """The innermost that is not in an installed package."""
        traceback = message.traceback
        innermost = max(self._lines, key=traceback.rfind, default="")
        return self._lines[innermost] if innermost and innermost in traceback else None
