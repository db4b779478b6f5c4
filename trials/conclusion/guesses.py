"""A placeholder that a job acted on is a doubt, until a run with other answers shows that it makes no difference."""

from __future__ import annotations

from ...devices.units import MIB
from ...probe.values.source_lines import shortened
from ..findings.base import Finding
from ..findings.guessed import SHARE_THAT_MATTERS, EvenRouting, GuessedBranch, GuessedSize
from ..run import Guess, Run
from .one_run import is_decided, status_of

# No number causes these errors.
_OF_THE_PROGRAM = (
    "NameError",
    "AttributeError",
    "ImportError",
    "ModuleNotFoundError",
    "SyntaxError",
    "FileNotFoundError",
)


def of_values(first: Run, other: Run | None) -> Finding | None:
    """`other` had placeholders from the other side."""
    if not first.guesses_of_values or not is_decided(first):
        return None
    if other is None or not is_decided(other):
        return _doubt(first.guesses_of_values[0], "unfinished" if other else "untried")
    before, after = first.demand_bytes, other.demand_bytes
    margin = max(SHARE_THAT_MATTERS * before, MIB)
    if not (earlier := [each for each in other.guesses_of_values if each.peak_live_bytes <= before + margin]):
        return None
    ends_sooner = "steps" in first.figures and other.figures.get("steps", 0) <= first.figures["steps"]
    if status_of(first) == "ok" and after > before + margin:
        return _doubt(earlier[-1], "oom" if status_of(other) == "oom" else "higher", after)
    if status_of(first) == "oom" and status_of(other) == "ok" and after < before - margin and not ends_sooner:
        return _doubt(earlier[-1], "fits", after)
    return None


def _doubt(guess: Guess, effect: str, need_bytes: int = 0) -> Finding:
    kind = GuessedSize if guess.kind == "size" else GuessedBranch
    return kind(shortened(guess.line), guess.kind, effect, need_bytes)


def of_routing(first: Run, worst: Run | None) -> Finding | None:
    """Real routing lies between even and worst, so a job that fits under both has no doubt."""
    if not first.guesses_of_routing or status_of(first) != "ok":
        return None
    line = shortened(first.guesses_of_routing[0].line)
    if worst is None or not is_decided(worst):
        return EvenRouting(line, "unknown", 0)
    return EvenRouting(line, "ok" if status_of(worst) == "ok" else "oom", worst.demand_bytes)


def why_unsupported(first: Run, retry: Run) -> str | None:
    """For a job that failed on a placeholder and on the other answer too. None if the fault is the job's own."""
    assert first.suspect
    if first.suspect.error in _OF_THE_PROGRAM and retry.ending.reason == first.ending.reason:
        return None
    return (
        f"the job failed after it read a placeholder at {shortened(first.suspect.line)}, and failed with the other "
        "answer too. The virtual GPU computes no such value, so if the job checks it, turn that check off. "
        f"Its error was {first.ending.reason}"
    )
