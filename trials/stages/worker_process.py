"""A worker process, seen from the parent. However the process ends, the stage gets a run."""

from __future__ import annotations

import contextlib
import os
import subprocess
import time
from dataclasses import replace
from pathlib import Path

from ...allocators import load_backend
from ...devices import discover
from ...devices.units import format_bytes
from ...probe.processes import STOP_SIGNAL, kill_descendants
from ..child import PARENT_VARIABLE, describe_exit, kill_group, module_command
from ..errors import BadInput
from ..findings.settings import HeldBack
from ..records.files import (
    INPUTS,
    LOG,
    PROGRESS,
    RESULT,
    RUN,
    SPEC,
    TRACE,
    cache_folder,
    read_progress,
    shared_by_ranks,
    write_json,
)
from ..records.spec import TrialSpec
from ..rehearsal.keeper import Keeper
from ..rehearsal.rehearsal import Rehearsal
from ..run import STOPPED_BY_USER, Ending, How, Run, take_over
from .template import Template

_GRACE_S = 15  # for a worker that is asked to stop, to save its peak and its trace
# Hydra and MLflow set these in the parent. A script would act on them, and log its runs to our store.
_PARENTS_OWN = ("HYDRA_", "MLFLOW_", "_MLFLOW_", "OC_CAUSE")


def on_its_card(spec: TrialSpec, environment: dict[str, str]) -> TrialSpec:
    """A spec is resolved for one card, and a sweep may give its trial another."""
    if spec.device.kind != "cuda" or spec.budget_bytes is None or "CUDA_VISIBLE_DEVICES" not in environment:
        return spec
    if (card := discover.visible_cards().get(environment["CUDA_VISIBLE_DEVICES"])) is None:
        return spec
    if why := discover.why_unusable(card, spec.torch_build):
        raise BadInput(why)
    utilization = spec.device.utilization
    asked_bytes = spec.budget_bytes if utilization is None else int(utilization * card.total_bytes)
    device = replace(card, utilization=utilization)
    return replace(spec, device=device, budget_bytes=min(asked_bytes, card.available_bytes))


class _Spawned:
    def __init__(self, folder: Path, environment: dict[str, str]) -> None:
        with (folder / LOG).open("ab") as log:
            self._process = subprocess.Popen(
                [*module_command("worker.main"), str(folder)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                start_new_session=True,  # so that its own children can be ended with it
            )
        self.trial_pid = self._process.pid

    def poll(self) -> int | None:
        return self._process.poll()

    def end(self) -> None:
        if self._process.poll() is None:
            kill_descendants(self.trial_pid)
        kill_group(self.trial_pid)
        self._process.wait()


def _imports_torch_itself(spec: TrialSpec) -> bool:
    """Whether the worker does. A replay under a pool needs no torch, and starts faster without it."""
    if spec.kind.is_recording:
        return load_backend(spec.allocator.backend).needs_torch and discover.can_host_virtual()
    return spec.generation is not None


class WorkerProcess:
    """Start it from the main thread: the worker dies with the thread that started it."""

    def __init__(self, spec: TrialSpec, folder: Path, environment: dict[str, str], *, one_of_many: bool) -> None:
        spec = on_its_card(spec, environment)
        self._spec, self._folder = spec, folder
        self.phase, self.share, self._offset = "start", 0.0, 0
        self._sampled_peak_bytes: int | None = None
        self._step = 0
        self._asked_to_stop_at: float | None = None
        folder.mkdir(parents=True, exist_ok=True)
        for stale in (RESULT, RUN, PROGRESS, TRACE, INPUTS):
            (folder / stale).unlink(missing_ok=True)
        (folder / LOG).write_bytes(b"")
        write_json(folder / SPEC, spec.to_json())

        variables = {key: value for key, value in os.environ.items() if not key.startswith(_PARENTS_OWN)}
        variables |= {PARENT_VARIABLE: str(os.getpid()), "PYTHONFAULTHANDLER": "1", **environment}
        self._rehearsal = None
        if job := spec.job:
            guards = {"guards_files": spec.guards_files, "guards_network": spec.guards_network}
            self._shared = shared_by_ranks(folder, job.ranks_before)
            untouched = [cache_folder(), self._shared] if job.ranks_before else [cache_folder()]
            self._rehearsal = Rehearsal(folder, Path(job.cwd), untouched=untouched, **guards)
            self._keeper = Keeper(folder.resolve())
            if job.sees_first_ranks_files:
                self._rehearsal.start_from(self._shared)
            variables = self._rehearsal.environment(variables)
        # A script must do its own imports, and a real driver does not survive a fork.
        forks = one_of_many and spec.device.kind == "virtual" and _imports_torch_itself(spec)
        self._process = Template.fork(folder, variables) if forks else _Spawned(folder, variables)

    def poll(self, deadline: float) -> Run | None:
        self._read_progress()
        if self._rehearsal and (why := self._rehearsal.why_disk_is_full()):
            self._end_processes()
            self._rehearsal.discard()
            self._keeper.dismiss()
            self._rehearsal = None
            (self._folder / RUN).unlink(missing_ok=True)  # it would blame whatever failed for want of room
            return self._end(Ending(How.FAILED, why))
        if time.monotonic() > deadline:
            reason = f"stopped after timeout_s={self._spec.timeout_s}, in phase {self.phase}"
            return self._end(Ending(How.TIMED_OUT, reason)) if self._has_stopped() else None
        if (code := self._process.poll()) is not None:
            return self._end(Ending(How.FAILED, f"the trial process {describe_exit(code)} and left no result"))
        return None

    @property
    def progress(self) -> str:
        """In words: its phase, and how far a job with steps has come."""
        if not (self._step and self._sampled_peak_bytes):
            return self.phase
        phase = "" if self.phase[-1].isdigit() else f"{self.phase}, "
        return f"{phase}step {self._step + 1:,}, peak {format_bytes(self._sampled_peak_bytes)} so far"

    def interrupt(self) -> Run:
        while not self._has_stopped():
            time.sleep(0.05)
        return self._end(STOPPED_BY_USER)

    def _read_progress(self) -> None:
        samples, self._offset = read_progress(self._folder, self._offset)
        for sample in samples:
            self.phase, self.share = sample["phase"], sample["share"]
            self._step = sample.get("step", self._step)
            self._sampled_peak_bytes = sample.get("peak_live_bytes", self._sampled_peak_bytes)

    def _has_stopped(self) -> bool:
        """Asks the worker to stop. It may be unable to hear that just now, so each call asks again."""
        self._asked_to_stop_at = self._asked_to_stop_at or time.monotonic()
        if self._process.poll() is not None or self._process.trial_pid is None:
            return True
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._process.trial_pid, STOP_SIGNAL)
        return time.monotonic() > self._asked_to_stop_at + _GRACE_S

    def _end_processes(self) -> None:
        has_cleared_up = self._process.poll() == 0
        self._process.end()
        if self._rehearsal and not has_cleared_up:
            self._rehearsal.kill_orphans()

    def _end(self, ending: Ending) -> Run:
        """`ending` applies unless the worker came to an end of its own."""
        self._end_processes()
        self._read_progress()
        if (run := take_over(self._folder)) is None:
            run = Run(ending, self._spec.first_figures())
            if self._sampled_peak_bytes:
                run = run.with_figures({"peak_live_bytes": self._sampled_peak_bytes})
        elif run.ending.how is How.INTERRUPTED:
            run = replace(run, ending=ending)
        if self._rehearsal and (job := self._spec.job):
            if job.every_rank and not job.ranks_before and run.figures.get("world_size", 1) > 1:
                self._rehearsal.leave_for_others(self._shared)
            notes = self._rehearsal.finish(keeps_changes=self._spec.measured and not job.ranks_before)
            run = run.with_findings(*map(HeldBack, notes))
            self._keeper.dismiss()
            self._rehearsal = None
        return run
