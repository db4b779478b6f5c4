"""Runs a command's trials, each in a fresh process, several at once where that changes no figure."""

from __future__ import annotations

import logging
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import yaml

from ...devices import discover, host_memory
from ...devices.units import GIB
from ...trials.records.files import CONFIG
from ...trials.records.result import Result
from ...trials.stages.context import SharedRuns
from ...trials.trial_process import TrialProcess
from ..comparing.peak import keep_checksums
from ..config.trials import Trial
from .progress import ProgressLine

_VIRTUAL_TRIAL_BYTES = 2 * GIB
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_log = logging.getLogger(__name__)

Runner = Callable[
    [Sequence[Trial], int | None, Callable[[Trial], None], Callable[[Trial, Result], None], Sequence[int]], None
]


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collects Ctrl-C and its kin instead of raising, so that runs are always closed. The third one is obeyed."""
    received: list[int] = []

    def note(number: int, _frame: object) -> None:
        received.append(number)
        if len(received) > 2:
            os._exit(128 + number)

    heard = [
        number for number in _STOP_SIGNALS if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN
    ]
    before = {number: signal.signal(number, note) for number in heard}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def worker_environments(trials: Sequence[Trial], at_once: int | None) -> list[dict[str, str]]:
    """One for each trial that may run at a time."""
    if any(trial.spec.device.kind == "cuda" for trial in trials):
        count = len(discover.real_gpus())
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        cards = visible.split(",")[:count] if visible else map(str, range(count))
        if any(trial.spec.job and trial.spec.job.command for trial in trials):
            return [{"CUDA_VISIBLE_DEVICES": ",".join(cards)}]  # a command may start a rank on each card
        return [{"CUDA_VISIBLE_DEVICES": card} for card in cards][:at_once]
    if at_once is None and any(trial.spec.real_numbers or trial.spec.job for trial in trials):
        at_once = 1  # real numbers use every core, and a script's host RAM is not known
    elif at_once is None:
        at_once = min(len(os.sched_getaffinity(0)), max(host_memory.available_host_bytes() // _VIRTUAL_TRIAL_BYTES, 1))
    return [{} for _ in range(at_once)]


def run_trials(
    trials: Sequence[Trial],
    at_once: int | None,
    started: Callable[[Trial], None],
    ended: Callable[[Trial, Result], None],
    stop: Sequence[int],
    *,
    more_to_come: bool = False,
) -> None:
    """Returns when all have ended, or soon after `stop` gets an entry."""
    waiting, idle = deque(trials), worker_environments(trials, at_once)[::-1]
    running: list[tuple[Trial, TrialProcess, dict[str, str]]] = []
    shared_runs: SharedRuns = {}
    one_of_many = more_to_come or len(trials) > 1
    if len(trials) > 1:
        _log.info("running %d trials, %d at a time", len(trials), min(len(idle), len(trials)))
    with ProgressLine(len(trials)) as progress:
        try:
            while (waiting or running) and not stop:
                while waiting and idle:
                    trial, environment = waiting.popleft(), idle.pop()
                    process = start_trial(trial, environment, one_of_many=one_of_many, shared_runs=shared_runs)
                    running.append((trial, process, environment))
                    started(trial)
                done = len(trials) - len(waiting) - len(running)
                progress.show(
                    done,
                    [(trial.name, process.progress.phase, process.progress.share) for trial, process, _ in running],
                )
                time.sleep(0.05)
                for entry in list(running):
                    trial, process, environment = entry
                    if (result := process.poll()) is not None:
                        running.remove(entry)
                        idle.append(environment)
                        if trial.spec.job:
                            keep_checksums(trial.folder, result)
                        progress.hide()
                        ended(trial, result)
        finally:
            progress.hide()
            for trial, result in [(trial, process.interrupt()) for trial, process, _ in running]:
                ended(trial, result)


def start_trial(
    trial: Trial,
    environment: dict[str, str],
    *,
    one_of_many: bool = False,
    shared_runs: SharedRuns | None = None,
) -> TrialProcess:
    _log.info("starting %s in %s", trial.name, trial.folder)
    trial.folder.mkdir(parents=True, exist_ok=True)
    config = yaml.safe_dump(trial.config, sort_keys=False, allow_unicode=True)
    (trial.folder / CONFIG).write_text(config, encoding="utf-8")
    return TrialProcess(trial.spec, trial.folder, environment, one_of_many=one_of_many, shared_runs=shared_runs)
