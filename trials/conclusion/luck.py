"""A job that does not get through on its worst batch or draw may still do so on its own. That is then a doubt."""

from __future__ import annotations

from ..findings.leaps import BadLuck
from ..findings.unseen import CaughtOom
from ..run import How, Run


def was_unlucky(run: Run) -> bool:
    """Whether a batch or a draw of our choosing may be why it did not get through."""
    has_caught_oom = any(isinstance(each, CaughtOom) for each in run.findings)
    return run.luck is not None and (run.ending.how in (How.OUT_OF_MEMORY, How.FAILED) or has_caught_oom)


def with_usual_luck(worst: Run, usual: Run) -> Run:
    assert worst.luck
    line, shapes, odds = worst.luck
    steps = usual.figures.get("reached_step", usual.figures.get("steps", 0))
    chance = 1 - (1 - min(odds, 1)) ** steps if odds else None
    error = worst.ending.reason if worst.ending.how is How.FAILED else ""
    if usual.ending.how is not How.FINISHED:
        return usual
    return usual.with_findings(BadLuck(line, shapes, chance, error))
