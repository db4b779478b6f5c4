"""Runs a sweep's trials through a Hydra launcher, such as submitit's for Slurm.

Nodes write their trial folders, which must be on a shared file system. This process watches the folders, and is the
only one that talks to MLflow.
"""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from ...trials.errors import BadInput
from ...trials.records.files import INPUTS, LEFT, SPEC, read_result
from ...trials.records.result import Result
from ...trials.records.spec import INTERRUPTED
from ...trials.rehearsal.inputs import save_variables_of_this_shell
from ..config.compose import run_hydra
from ..config.overrides import key_of
from ..config.quoting import quote
from ..config.trials import Trial
from ..config.user_command import split_command, with_implied_workload, with_overrides
from ..reports.terminal import say, wrapped
from .local import Runner
from .on_node import run_on_node, write_cut_short
from .progress import ProgressLine
from .submitit_jobs import GONE, SubmititJobs

_STOP = ".stop"
_ASK_EVERY_S = 10  # the scheduler, which others share
_FILES_LAG_S = 60  # how long NFS may hide a file that a node has written


def split_launcher(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The arguments that describe the sweep, and those that say where it runs."""
    launcher = [each for each in arguments if each.lstrip("+").startswith(("hydra/launcher=", "hydra.launcher."))]
    if "hydra/launcher=basic" in launcher:
        return list(arguments), []
    return [each for each in arguments if each not in launcher], launcher


def launched_by_hydra(arguments: Sequence[str], sweep_folder: Path) -> Runner:
    def run(
        trials: Sequence[Trial],
        _at_once: int | None,
        started: Callable[[Trial], None],
        ended: Callable[[Trial, Result], None],
        stop: Sequence[int],
    ) -> None:
        if trials:
            _Launch(arguments, sweep_folder, trials, started, ended).watch(stop)

    return run


class _Launch:
    def __init__(
        self,
        arguments: Sequence[str],
        sweep_folder: Path,
        trials: Sequence[Trial],
        started: Callable[[Trial], None],
        ended: Callable[[Trial, Result], None],
    ) -> None:
        ours, self._command = split_command(arguments)
        place = f"hydra.sweep.dir={quote(str(sweep_folder))}"
        self._arguments = with_overrides(with_implied_workload(ours, self._command), [place])
        self._started, self._ended, self._stop_file = started, ended, sweep_folder / _STOP
        self._waiting, self._count = {trial.number: trial for trial in trials}, len(trials)
        self._begun: set[int] = set()
        self._over_since: dict[int, float] = {}  # when each job was first seen to have ended
        self._error: BaseException | None = None
        launcher = next((each.partition("=")[2] for each in ours if key_of(each) == "hydra/launcher"), "")
        self._jobs, self._progress = SubmititJobs(launcher, set(self._waiting)), ProgressLine(len(trials))

    def watch(self, stop: Sequence[int]) -> None:
        """Returns when every trial has ended, or soon after `stop` gets an entry."""
        folders = {trial.folder: trial.config["min_budget"] for trial in self._waiting.values()}
        for stale in (self._stop_file, *(folder / name for folder in folders for name in (LEFT, SPEC))):
            stale.unlink(missing_ok=True)
        (thread := threading.Thread(target=self._launch, args=[folders], daemon=True)).start()
        try:
            with self._progress:
                self._poll(thread, stop)
        finally:
            self._stop_the_rest(thread)
        if self._error and not self._begun:
            raise BadInput(_first_words(self._error))
        reason = INTERRUPTED if stop else f"the launcher gave no result: {_first_words(self._error or 'it ended')}"
        for number in [each for each in self._waiting if each in self._begun or not stop]:
            self._end(number, write_cut_short(self._waiting[number], reason))

    def _launch(self, folders: dict[Path, bool]) -> None:
        task = functools.partial(run_on_node, wanted=folders, stop_file=self._stop_file, command=self._command)
        try:
            with self._jobs.taking_over():
                run_hydra(lambda config: task(config), self._arguments)  # Hydra asks its task for a file and a module
        except BaseException as error:
            self._error = error

    def _poll(self, thread: threading.Thread, stop: Sequence[int]) -> None:
        asked_at, is_awaited = time.monotonic(), True
        while self._waiting and is_awaited and not stop:
            time.sleep(0.2)
            is_awaited = thread.is_alive() or bool(self._jobs.by_number.keys() & self._waiting.keys())
            self._read_folders()
            if self._jobs.by_number and time.monotonic() > asked_at + _ASK_EVERY_S:
                self._end_those_without_a_job()
                asked_at = time.monotonic()
            running = [("running", trial.name, 0) for number, trial in self._waiting.items() if number in self._begun]
            self._progress.show(self._count - len(self._waiting), running or [("waiting", "for a node", 0)])

    def _read_folders(self) -> None:
        for number, trial in list(self._waiting.items()):
            if number not in self._begun and (trial.folder / SPEC).exists():
                self._begun.add(number)
                self._started(trial)
            if (trial.folder / LEFT).exists() and (result := read_result(trial.folder)):
                save_variables_of_this_shell(trial.folder / INPUTS)
                self._end(number, result)

    def _end_those_without_a_job(self) -> None:
        states = self._jobs.ended()
        self._read_folders()  # again, since a job may have finished while the scheduler was answering
        self._over_since = {number: self._over_since.get(number, time.monotonic()) for number in states}
        for number in sorted(states.keys() & self._waiting.keys()):
            job, state, trial = self._jobs.by_number[number], states[number], self._waiting[number]
            may_be_whole = state in ("COMPLETED", GONE) and time.monotonic() < self._over_since[number] + _FILES_LAG_S
            if not may_be_whole:
                log = f". Its log is {job.paths.stderr}" if job.paths.stderr.exists() else ""
                how = "left the queue" if state == GONE else f"ended as {state}"
                note = f"job {job.job_id} {how} before {trial.name} had a result{log}"
                self._end(number, write_cut_short(trial, INTERRUPTED, note))

    def _end(self, number: int, result: Result) -> None:
        self._progress.hide()
        self._ended(self._waiting.pop(number), result)

    def _stop_the_rest(self, thread: threading.Thread) -> None:
        if not self._waiting:
            return
        self._stop_file.touch()
        thread.join(_ASK_EVERY_S)  # it may be halfway through submitting
        if left := self._jobs.cancel(self._waiting):
            text = f"Slurm did not answer. Cancel the rest with: scancel {' '.join(left)}"
            say(("warning: ", "yellow"), wrapped(text), stderr=True)


def _first_words(error: BaseException | str) -> str:
    return " ".join(str(error).split())[:500]
