"""Brings a log to a form in which a message reads the same however it was wrapped, quoted or prefixed.

A terminal breaks a line anywhere, even inside a number, and a pasted copy may lose the space at the break. So all
white space is dropped, from the log and from the phrases that are looked for in it.
"""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

from ...devices.units import parse_bytes
from .text import ascii_part

_COLOUR = re.compile(r"(?:\x1b|\\u001[bB]|\\x1b|\\033)\[[\d;]{0,30}[A-Za-z]")
_PREFIXES = (  # what launchers and loggers put before each line
    r"\[(?!\d+,\d+,\d+\])[^\]\n]{0,80}\](?:<std\w+>)?:?",  # torchrun and mpirun, but not a CUDA thread's index
    r"\([^)\n]{0,80}pid=\d+[^)\n]{0,40}\)",  # Ray and vLLM
    r"[\w.-]{0,40}\d: ",  # srun's task, or pdsh's host
    r"[\w.-]{1,40}[-_]\d+ +\|",  # docker compose
    r"\d{4}-\d\d-\d\d[T ][\d:.,]+Z?",
    r"(?:- )?(?:CRITICAL|ERROR|WARNING|INFO) (?:\d\d-\d\d [\d:]+|- )?",
    r"[EWI]\d{4} [\d:.]+ +\d+ [^\]\n]{1,80}\]",  # glog
    r"E {3}",  # pytest
)
_PREFIX = re.compile(rf"\n(?!\n)(?:[ \t>|#]{{0,80}}+(?:{'|'.join(_PREFIXES)})){{1,12}}+")
_DROPPED = dict.fromkeys([*range(ord(" ") + 1), *b"\"'`*|#>^~\\_:"])
_SIZE = r"((?:\d{1,3}(?:,\d{3}){1,5}(?:\.\d{1,20})?|\d{1,20}(?:[.,]\d{1,20})?)(?:[kmgt]i?b|bytes|b))"
_LONGEST = 1500  # squeezed characters of one message
_FRAME_LENGTH, _TRACEBACK_LENGTH = 600, 12_000
_FRAME = r",line\d+,(?=in)|\.py\d+(?=in)"  # as Python prints one, and as rich does
TRACEBACK = "traceback(mostrecentcalllast)"


@dataclass(frozen=True)
class Message:
    """A place in a squeezed log."""

    log: str
    start: int
    stop: int  # where the same wording begins again

    @property
    def text(self) -> str:
        return self.log[self.start : min(self.stop, self.start + _LONGEST)]

    def before(self, length: int) -> str:
        return self.log[max(self.start - length, 0) : self.start]

    @property
    def last_frame(self) -> str:
        return pattern(f"{_FRAME}|traceback").split(self.before(_FRAME_LENGTH))[-1]

    @property
    def traceback(self) -> str:
        """The frames that lead to it. Empty if it was printed without any."""
        if not pattern(_FRAME).search(self.before(_FRAME_LENGTH)):
            return ""
        return self.before(_TRACEBACK_LENGTH).rpartition(TRACEBACK)[2]


def squeezed(log: str) -> str:
    """In lower case, without colours, line prefixes, white space, or the marks that quote and frame text."""
    return squeezed_phrase(unprefixed(log))


def unprefixed(log: str) -> str:
    text = ascii_part(_COLOUR.sub("", log))
    for line_end in ("\r", "\\r", "\\n"):  # JSON and repr() spell them out
        text = text.replace(line_end, "\n")
    return _PREFIX.sub("", "\n" + text)


def squeezed_phrase(phrase: str) -> str:
    return phrase.translate(_DROPPED).lower()


@functools.cache
def pattern(spelling: str) -> re.Pattern[str]:
    """A regular expression for squeezed text. Its spaces are only for the reader, and `#` captures a size."""
    return re.compile(spelling.replace(" ", "").replace("#", _SIZE))


def bytes_of(size: str) -> int:
    """A comma separates thousands if three digits follow it, and otherwise is a decimal point."""
    plain = size.replace(",", "") if re.match(r"\d{1,3},\d{3}(?!\d)", size) else size.replace(",", ".")
    return parse_bytes(plain)


def size_in(text: str, *spellings: str) -> int | None:
    """The size that the first matching pattern captures."""
    for spelling in spellings:
        if match := pattern(spelling).search(text):
            return bytes_of(match[1])
    return None
