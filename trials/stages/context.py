"""What the stages of one trial share."""

from __future__ import annotations

import time
from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from ...allocators import load_backend
from ..records.files import ENDED, PICTURE, PLAN, PROGRESS, RESULT, TRACE
from ..records.result import Result, remarks_of
from ..records.spec import TrialSpec
from .worker_process import WorkerProcess

_T = TypeVar("_T")
Steps = Generator[None, None, _T]  # yields while a process runs, and returns its finding


class Interrupted(Exception):
    """Thrown into a stage when the user stops the command."""


@dataclass
class Context:
    spec: TrialSpec
    folder: Path
    environment: dict[str, str] = field(default_factory=dict)
    one_of_many: bool = False
    # Uncapped runs that the trials of a sweep share: the twin's spec -> its folder, or None while it runs.
    uncapped_runs: dict[str, Path | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.deadline = time.monotonic() + self.spec.timeout_s
        self.phase, self.share = "start", 0.0
        self.interrupted = self.replayed_under_torch = False
        self.notes: list[str] = []  # about the stages other than the measured run
        self.remarks: list[tuple[str, str]] = []  # each such stage's name, with what it found

    def clear_folder(self) -> None:
        """The user may have named a used folder."""
        self.folder.mkdir(parents=True, exist_ok=True)
        for stale in (ENDED, RESULT, PROGRESS, TRACE, PLAN, PICTURE):
            (self.folder / stale).unlink(missing_ok=True)

    def hear(self, stage: str, result: Result) -> None:
        self.remarks += [(stage, remark) for remark in remarks_of(result)]

    def hear_from(self, inner: Context) -> None:
        """One that was made from this for a stage."""
        self.interrupted = inner.interrupted
        self.replayed_under_torch |= inner.replayed_under_torch

    def start(self, spec: TrialSpec, folder: Path) -> WorkerProcess:
        self.replayed_under_torch |= spec.workload == "snapshot" and load_backend(spec.allocator.backend).needs_torch
        return WorkerProcess(spec, folder, self.environment, one_of_many=self.one_of_many)

    def wait(self, process: WorkerProcess, stage: str = "", deadline: float = 0) -> Steps[Result]:
        """`stage` is shown before the process's phase."""
        try:
            while (result := process.poll(deadline or self.deadline)) is None:
                self.phase, self.share = f"{stage} {process.phase}".strip(), process.share
                yield
        except Interrupted:
            self.interrupted = True
            result = process.interrupt()
        return result


def complete(steps: Steps[_T]) -> _T:
    """Runs a stage to its end, for a caller that has nothing else to do."""
    try:
        while True:
            next(steps)
            time.sleep(0.02)
    except StopIteration as end:
        return end.value
