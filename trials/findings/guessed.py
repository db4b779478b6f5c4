"""What follows from values that nobody computed. docs/design/shapes-only.md explains placeholders."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

from ...devices.units import MIB, format_bytes
from ..listing import first_few
from ..records.result import Status, Weight
from .base import Doubt, Finding, Inexact, Room

Lines = list[tuple[str, int]]  # source lines, each with a count or a size, largest first

SHARE_THAT_MATTERS = 0.02  # of the peak
_LINES_SHOWN, _MOST_OF_A_KIND = 4, 3
_DECIDED = {"branch": "a branch", "size": "a size or a loop count", "value": "what followed"}
_EFFECTS = {
    "untried": "The job was not run with other answers, so their effect is not known",
    "unfinished": "The job did not finish with other answers, so their effect is not known",
    "oom": "With another answer the job runs out of memory, and needs at least {}",
    "higher": "With another answer the job still fits, and peaks at {}",
    "fits": "With another answer the job fits, and peaks at {}",
}


def _that_matter(lines: Lines, room: Room) -> Lines:
    least_bytes = max(SHARE_THAT_MATTERS * room.peak_live_bytes, MIB)
    largest = dict(reversed(lines))
    return sorted(((line, size) for line, size in largest.items() if size >= least_bytes), key=lambda each: -each[1])


def _listed(lines: Lines) -> str:
    return first_few([f"{line} ({count}x)" for line, count in lines], _LINES_SHOWN)


class GuessedBranch(Doubt):
    """A [placeholder](../design/shapes-only.md) decided a branch, and with the other answer the job's peak moved or
    the job did not finish. Work out which answer a real run would give at the line that is named."""

    line: str
    decided: str  # branch, size or value
    effect: str  # of the other answer
    need_bytes: int = 0  # with the other answer

    def sentence(self) -> str:
        effect = _EFFECTS[self.effect].format(format_bytes(self.need_bytes))
        return f"a value that nobody computed decided {_DECIDED[self.decided]} at {self.line}. {effect}"


class OtherAnswer(Doubt, code="guessed_branch"):
    """The job failed on a placeholder, so alloclab ran it again with the other answer. The figures are that run's."""

    lines: str
    error: str
    says = (
        "the job failed on a value that nobody computed, at {lines}, and so got the other answer there. "
        "The first time: {error}"
    )

    def weigh(self, status: Status) -> Weight | None:
        return "doubt" if status in ("ok", "oom") else None


class GuessedSize(GuessedBranch):
    """A placeholder decided a size or a loop count, and with a larger one the job's peak moved or the job did not
    finish. Work out how large the real value can be."""


class BytesAtStake(Doubt, code="guessed_size"):
    """Placeholders decided the size of a tensor, as in indexing by a mask, and it could be 2% of the peak or more."""

    line: str
    size_bytes: int
    says = "values that nobody computed decided the size of a tensor of up to {size_bytes:bytes} at {line}"

    @classmethod
    def read(cls, room: Room, lines: Lines) -> Iterator[Finding]:
        for line, size_bytes in _that_matter(lines, room)[:_MOST_OF_A_KIND]:
            yield cls(line, size_bytes)


class _AtLines(Doubt, abstract=True):
    line: str

    @classmethod
    def read(cls, room: Room, lines: Lines) -> Iterator[Finding]:
        for line, _ in lines[:_MOST_OF_A_KIND]:
            yield cls(line)


class MasksAtWorst(_AtLines, code="guessed_size"):
    """A mask that nobody computed kept every element, which needs the most memory. That is a doubt only for an OOM."""

    says = "a mask that nobody computed was taken to keep everything at {line}, and a real one may keep less"

    def weigh(self, status: Status) -> Weight:
        return "doubt" if status == "oom" else "inexact"


class SizedByKernels(_AtLines, code="guessed_size"):
    """The result of a compiled or Triton kernel decided a size, and such kernels compute nothing here."""

    says = "a compiled or Triton kernel computed nothing, and its result decided a size at {line}"


class LostRouting(_AtLines):
    """The routing of a mixture of experts was too large to follow. Try a smaller batch, and scale its figures."""

    says = "routing at {line} is too large to follow, so some experts or choices may never have run"


class EvenRouting(Doubt):
    """Routing was spread evenly, and decided a size. If the job also fits with the worst routing, this is only
    inexact. If not, limit what one expert takes."""

    line: str
    worst: Literal["ok", "oom", "unknown"]  # how the job ends with the worst routing
    need_bytes: int

    def weigh(self, status: Status) -> Weight:
        return "inexact" if self.worst == "ok" else "doubt"

    def sentence(self) -> str:
        effect = {
            "ok": f"still fits, and peaks at {format_bytes(self.need_bytes)}",
            "oom": f"runs out of memory, and needs at least {format_bytes(self.need_bytes)}",
            "unknown": "was not seen to finish, so its need is not known",
        }[self.worst]
        decided = f"evenly spread routing decided a size or a value at {self.line}"
        return f"{decided}. If nearly all rows pick alike, the job {effect}"


class CycleCollector(Doubt, reads="cycles"):
    """Python's cycle collector freed tensors, and the moment at which it runs varies. Break the cycle."""

    line: str
    size_bytes: int
    says = (
        "Python's cycle collector freed {size_bytes:bytes} of tensors at once, while at {line}, and in a real run it "
        "may come later and let more pile up"
    )

    @classmethod
    def read(cls, room: Room, lines: Lines) -> Iterator[Finding]:
        for line, size_bytes in _that_matter(lines, room)[:1]:
            yield cls(line, size_bytes)


class ReadBacks(Inexact):
    """The job read values back from the card, such as a loss to print, and got placeholders."""

    lines: Lines

    def sentence(self) -> str:
        return f"values that nobody computed were read back as placeholders at {_listed(self.lines)}"


class GuessedShapes(Inexact):
    """A tensor's size depended on placeholders. A large one is the doubt `guessed_size` as well."""

    lines: Lines

    def sentence(self) -> str:
        return f"a tensor's size depends on values that nobody computed, at {_listed(self.lines)}"


class SpreadIndices(Inexact):
    """Indices that nobody computed were spread evenly over their range."""

    says = "indices that nobody computed (top-k, argmax, sort, sampling) were spread evenly, and any routing too"


class ValuesCapped(Inexact):
    """alloclab keeps the values of small tensors in host RAM, and that store was full."""

    tensors: int
    says = "host values reached their cap on RAM, so {tensors} small tensors got placeholders"


class InventedWeights(Inexact):
    """The job computed on the CPU with weights that were never loaded."""

    line: str
    says = "the CPU computed with weights that were not loaded, first at {line}: they were random numbers"
