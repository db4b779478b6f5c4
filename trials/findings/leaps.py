"""What leaping through a job's loops left out, and what luck may bring. docs/design/whole-job.md explains both."""

from __future__ import annotations

from collections.abc import Iterator

from ...devices.units import format_bytes
from ..records.result import Status, Weight
from .base import Finding, Note, Room
from .unseen import Skipped

_ROOM_FOR_ROUNDING = 0.98


class Leapt(Note):
    """alloclab [leapt over](../design/whole-job.md) the turns of a loop in which nothing new happens."""

    line: str
    turns: int
    leapt: int

    def sentence(self) -> str:
        return f"the loop at {self.line} came to turn {self.turns:,}, and {self.leapt:,} of its turns were leapt over"


class MovingSizes(Note):
    """The job ran out of memory after a leap over turns whose sizes change, so it may do so at an earlier step."""

    line: str
    says = "sizes change from turn to turn at {line}, so the job may run out sooner, in a step that was leapt over"

    def weigh(self, status: Status) -> Weight | None:
        return "inexact" if status == "oom" else None


class _OutOfReach(Skipped, abstract=True):
    line: str
    cuts_short = False


class MovingNumber(_OutOfReach, code="out_of_reach"):
    """The job tests a clock, or another number that a leap does not move. Check what the other outcome needs."""

    says = (
        "{line} tests a clock or another number that a leap could not bring there, so what follows when the test "
        "comes out otherwise was not seen"
    )


class UnknownSizes(_OutOfReach, code="out_of_reach"):
    """The turns of a loop differ in size, and no loader, list or random draw explains it."""

    says = "the turns of the loop at {line} differ in size for a reason that was not found, and a larger one may come"


class UnmetTop(_OutOfReach, code="out_of_reach"):
    """The job rounds a number that rises and falls along a curve, and alloclab may have leapt over its extreme."""

    says = "{line} rounds a number that rises and falls, and a step that was leapt over may make a larger size of it"


class UnmetRows(_OutOfReach, code="out_of_reach"):
    """The loop looks up rows of different sizes in an order that could not be foreseen."""

    says = "{line} looks up rows of different sizes, and the largest was not among those that ran"


class UnreadFiles(_OutOfReach, code="out_of_reach"):
    """The loop reads another file in each turn, and most were not read."""

    says = "{line} reads another file in each turn, and one that was leapt over may be larger"


class Patience(_OutOfReach, code="out_of_reach"):
    """The job stopped early, since a placeholder loss never improves. Turn early stopping off for the trial."""

    says = (
        "the job seems to have stopped at {line} because its loss, which nobody computed, never improved, so its "
        "later epochs were not seen"
    )


class LeapFailed(Skipped, code="out_of_reach"):
    """alloclab met an error of its own while it followed the job. `trial.log` has the traceback."""

    error: str
    cuts_short = False
    says = "alloclab could not go on following the job's loops, so some of what it leapt over is unchecked: {error}"


class Kept(Skipped, code="growth"):
    """A loop keeps memory from turn to turn, and the turns that were leapt over would have kept more. It is a doubt if
    the card has no room for that, and otherwise it only makes the peak too low."""

    line: str
    size_bytes: int
    has_room: bool
    cuts_short = False

    @classmethod
    def read(cls, room: Room, line: str, size_bytes: int) -> Iterator[Finding]:
        yield cls(line, size_bytes, room.peak_live_bytes + size_bytes <= _ROOM_FOR_ROUNDING * room.cap_bytes)

    def weigh(self, status: Status) -> Weight | None:
        return "inexact" if self.has_room or status == "oom" else "doubt"

    def sentence(self) -> str:
        kept = f"the loop at {self.line} keeps memory, and the turns that were leapt over would add"
        return f"{kept} {format_bytes(self.size_bytes)} to the peak" + ("" if self.has_room else ", which does not fit")


class BadLuck(Skipped):
    """The job fits as its shuffles and random draws usually come out, and not with the worst that they can give. Limit
    the size of a batch, or of the draw."""

    line: str
    shapes: list[list[int]] | None  # of the batch; None for a draw
    chance: float | None  # that the job meets such a batch
    error: str = ""  # if it failed, and did not run out
    cuts_short = False

    def sentence(self) -> str:
        if self.shapes is None:
            luck = f"the random draw at {self.line} at its extreme"
        else:
            luck = f"a batch{''.join(f' of shape {shape}' for shape in self.shapes)} from the loader at {self.line}"
        if self.error:
            return f"with {luck} the job failed, so its memory is not known: {self.error}"
        if self.chance is None:
            return f"with {luck} the job runs out of memory. It fitted as things came out in this run"
        chance = "under 0.1%" if self.chance < 0.001 else f"about {self.chance:.{0 if self.chance > 0.02 else 1}%}"
        return f"an unlucky shuffle runs out of memory, with {luck}. The chance that the job meets one is {chance}"
