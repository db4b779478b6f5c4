"""What the stages of one trial share: its folder, its clock, and how they start a run."""

from __future__ import annotations

import logging
import time
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from ...devices.units import format_bytes
from ..conclusion import conclude
from ..records.files import ENDED, PAGE, PICTURE, PLAN, PROGRESS, RESULT, TRACE, write_result
from ..records.spec import TrialSpec
from ..run import Purpose, Run
from .worker_process import WorkerProcess

_T = TypeVar("_T")
Steps = Generator[None, None, _T]  # yields while a process runs, and returns what it came to
SharedRuns = dict[str, tuple[Run, Path] | None]  # a spec -> its run and that run's folder, or None while it runs

_log = logging.getLogger(__name__)


class Interrupted(Exception):
    """Thrown into a stage when the user stops the command."""


@dataclass
class Progress:
    """Of the whole trial, whichever stage is running."""

    deadline: float
    phase: str = "start"
    share: float = 0
    interrupted: bool = False
    replayed_under_torch: bool = False


@dataclass(frozen=True)
class Context:
    spec: TrialSpec
    folder: Path
    progress: Progress
    environment: dict[str, str] = field(default_factory=dict)
    one_of_many: bool = False
    shared_runs: SharedRuns = field(default_factory=dict)  # among the trials of a sweep

    @classmethod
    def starting(cls, spec: TrialSpec, folder: Path) -> Context:
        return cls(spec, folder, Progress(time.monotonic() + spec.timeout_s))

    @property
    def interrupted(self) -> bool:
        return self.progress.interrupted

    def of(self, spec: TrialSpec, folder: Path | None = None) -> Context:
        return replace(self, spec=spec, folder=folder or self.folder)

    def log(self, message: str) -> None:
        _log.info("%s: %s", self.folder, message)

    def clear_folder(self) -> None:
        """The user may have named a used folder."""
        self.folder.mkdir(parents=True, exist_ok=True)
        for stale in (ENDED, RESULT, PROGRESS, TRACE, PLAN, PICTURE, PAGE):
            (self.folder / stale).unlink(missing_ok=True)

    def run(self, purpose: Purpose, deadline: float = 0) -> Steps[Run]:
        """Runs the spec once, in a worker, and leaves its result in the folder."""
        spec, progress = self.spec, self.progress
        self.log(f"starting the {purpose} on {spec.device.label} under {spec.allocator.name}")
        label = "" if purpose is Purpose.MEASURED else f"{purpose}: "
        if spec.job and spec.job.ranks_before:
            label += f"rank {spec.job.rank} "
        process = WorkerProcess(spec, self.folder, self.environment, one_of_many=self.one_of_many)
        try:
            while (run := process.poll(deadline or progress.deadline)) is None:
                progress.phase, progress.share = label + process.progress, process.share
                yield
        except Interrupted:
            progress.interrupted = True
            run = process.interrupt()
        self.log(f"the {purpose} ended: {run.ending.how}, live {format_bytes(run.figures.get('peak_live_bytes', 0))}")
        return self.keep(replace(run, purpose=purpose))

    def keep(self, run: Run) -> Run:
        """As the run whose result and trace are in the folder."""
        write_result(self.folder, conclude(self.spec, [run]).to_result())
        return replace(run, trace=self.folder / TRACE if (self.folder / TRACE).exists() else None)


def complete(steps: Steps[_T]) -> _T:
    """Runs a stage to its end, for a caller that has nothing else to do."""
    try:
        while True:
            next(steps)
            time.sleep(0.02)
    except StopIteration as end:
        return end.value
