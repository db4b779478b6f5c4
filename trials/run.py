"""One execution of a trial's job, or one replay: the facts of it. `conclusion` says what they mean."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from ..traces.oom_record import OomRecord
from .findings.base import KINDS, Finding
from .records.files import RUN, write_json
from .records.result import INTERRUPTED, Figures, without_unknowns


class Purpose(StrEnum):
    MEASURED = "measured run"
    OTHER_ANSWER = "run with the other answer"  # of a job that failed on a placeholder
    USUAL_LUCK = "run with the job's own batches and draws"  # of one that did not get through on the worst
    OTHER_SIDE = "run with other placeholders"
    WORST_ROUTING = "run with the worst routing"
    UNCAPPED = "uncapped run"
    SETTINGS = "run with other settings"
    LEVERS = "run with levers"
    REPLAY = "replay"
    LEAST_CAP = "search for the least cap"
    CURE = "search for a cure"


class How(StrEnum):
    FINISHED = "finished"
    OUT_OF_MEMORY = "out of memory"
    REFUSED = "refused"  # alloclab cannot measure this job
    TIMED_OUT = "timed out"
    INTERRUPTED = "interrupted"
    FAILED = "failed"


class Ending(NamedTuple):
    how: How
    reason: str = ""
    oom: OomRecord | None = None


FINISHED, STOPPED_BY_USER = Ending(How.FINISHED), Ending(How.INTERRUPTED, INTERRUPTED)


class Guess(NamedTuple):
    """A line of the user's that used a placeholder."""

    line: str
    kind: str  # branch, size, value or routing
    peak_live_bytes: int  # until then


class Suspect(NamedTuple):
    """The last line that read a placeholder before the job failed."""

    line: str
    error: str  # the name of its class


class Luck(NamedTuple):
    """A batch or a random draw of our choosing, with which the job failed or ran out of memory."""

    line: str
    shapes: list[list[int]] | None  # None for a draw
    odds: float | None  # that a step has such a batch


@dataclass(frozen=True)
class Run:
    ending: Ending
    figures: Figures  # read-only
    findings: tuple[Finding, ...] = ()
    guesses: tuple[Guess, ...] = ()
    suspect: Suspect | None = None
    ranks_to_run: tuple[int, ...] | None = None  # those that may differ from this one, if it knows
    luck: Luck | None = None
    purpose: Purpose = Purpose.MEASURED
    trace: Path | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "figures", MappingProxyType(without_unknowns(dict(self.figures))))

    def with_figures(self, figures: Figures) -> Run:
        return replace(self, figures={**self.figures, **figures})

    def with_findings(self, *findings: Finding) -> Run:
        return replace(self, findings=(*self.findings, *findings))

    @property
    def guesses_of_values(self) -> list[Guess]:
        """Those that another answer can be tried for."""
        return [guess for guess in self.guesses if guess.kind != "routing"]

    @property
    def guesses_of_routing(self) -> list[Guess]:
        return [guess for guess in self.guesses if guess.kind == "routing"]

    @property
    def least_peak_bytes(self) -> int:
        """Its peak, had cuDNN taken its leanest engines."""
        return self.figures.get("least_peak_bytes", self.figures.get("peak_live_bytes", 0))

    @property
    def demand_bytes(self) -> int:
        """Its peak, or what it would have held had its last request been served."""
        oom = self.ending.oom or {}
        return max(self.figures.get("peak_live_bytes", 0), oom.get("live_bytes", 0) + oom.get("requested_bytes", 0))


def hand_over(run: Run, folder: Path) -> None:
    """From a worker to its parent, which knows the purpose and finds the trace."""
    findings = [(finding.name, vars(finding)) for finding in run.findings]
    rest = run.guesses, run.suspect, run.ranks_to_run, run.luck
    write_json(folder / RUN, [run.ending, dict(run.figures), findings, *rest])


def take_over(folder: Path) -> Run | None:
    """None if the worker left none."""
    if not (folder / RUN).exists():
        return None
    ending, figures, findings, guesses, suspect, ranks_to_run, luck = json.loads((folder / RUN).read_bytes())
    (folder / RUN).unlink()
    return Run(
        Ending(How(ending[0]), *ending[1:]),
        figures,
        tuple(KINDS[name](**fields) for name, fields in findings),
        tuple(Guess(*guess) for guess in guesses),
        Suspect(*suspect) if suspect else None,
        None if ranks_to_run is None else tuple(ranks_to_run),
        Luck(*luck) if luck else None,
    )
