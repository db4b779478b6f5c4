"""The jobs that submitit's launchers submit for a sweep.

Left alone, Hydra's launcher waits for each job in turn and gives up on all at the first that fails. It learns of a
cancelled one from `sacct` alone, which needs Slurm's accounting and is asked as seldom as once in ten minutes.
"""

from __future__ import annotations

import importlib.util
import subprocess
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from ...trials.errors import BadInput

GONE = "GONE"  # Slurm forgets a job some minutes after its end, and at once if it was cancelled while waiting
_SLURM_ENDINGS = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"}
_SLURM_ENDINGS |= {"PREEMPTED", "TIMEOUT"}
_ANSWER_S = 30


class SubmititJobs:
    def __init__(self, launcher: str, wanted: Collection[int]) -> None:
        """`wanted` are the trials' numbers. No job is submitted for another, such as one that has finished before."""
        self._launcher, self._wanted = launcher, wanted
        self.by_number: dict[int, Any] = {}

    @contextmanager
    def taking_over(self) -> Iterator[None]:
        """Inside, the launcher returns as soon as it has submitted."""
        if not self._launcher.startswith("submitit"):
            yield
            return
        if not importlib.util.find_spec("submitit"):
            raise BadInput(f"hydra/launcher={self._launcher} needs alloclab's `slurm` extra: pip install '.[slurm]'")
        from submitit import AutoExecutor

        map_array = AutoExecutor.map_array

        def submit(executor: Any, launcher: Any, *columns: Any) -> list[Any]:
            if (launcher.params["nodes"], launcher.params["tasks_per_node"]) != (1, 1):
                raise BadInput("a trial is one task on one node: leave hydra.launcher.nodes and tasks_per_node at 1")
            if calls := {call[2]: call for call in zip(*columns, strict=True) if call[2] in self._wanted}:
                jobs = map_array(executor, launcher, *zip(*calls.values(), strict=True))
                self.by_number |= dict(zip(calls, jobs, strict=True))
            return []

        with mock.patch.object(AutoExecutor, "map_array", submit):
            yield

    def ended(self) -> dict[int, str]:
        """How each job that is over has ended, by its trial's number. None is over while Slurm does not answer."""
        if self._launcher != "submitit_slurm":
            return {number: job.state for number, job in self.by_number.items() if job.done()}
        listing = _ask("squeue", "--me", "--all", "--states=all", "--array", "--noheader", "--format=%i %T")
        if listing is None:
            return {}
        known = dict(line.split() for line in listing.splitlines() if len(line.split()) == 2)
        states = {number: known.get(job.job_id, GONE) for number, job in self.by_number.items()}
        return {number: state for number, state in states.items() if state in {*_SLURM_ENDINGS, GONE}}

    def cancel(self, numbers: Collection[int]) -> list[str]:
        """Returns the ids of those that may be left in Slurm's queue. Other jobs end at the sweep's stop file."""
        ids = [job.job_id for number, job in self.by_number.items() if number in numbers]
        if self._launcher != "submitit_slurm" or not ids:
            return []
        return ids if _ask("scancel", *ids) is None else []


def _ask(*command: str) -> str | None:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=_ANSWER_S, check=True).stdout
    except subprocess.SubprocessError:
        return None
