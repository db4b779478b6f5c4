"""One trial of a sweep, as a launcher's job runs it. The folder is all that it shares with the submitting process."""

from __future__ import annotations

import os
import time

from submitit.core.utils import UncompletedJobError
from submitit.helpers import Checkpointable

from ...trials.conclusion import conclude
from ...trials.errors import BadInput
from ...trials.findings.base import Finding
from ...trials.findings.settings import OutOfTime
from ...trials.records.files import LEFT, read_result, write_result
from ...trials.records.result import Result, figures_of
from ...trials.run import STOPPED_BY_USER, Ending, How, Run
from ..comparing.peak import keep_checksums
from ..config.composed import Composed
from ..config.trials import Trial, check_trials
from ..verbose import logging_if_asked
from .local import deferred_signals, start_trial

# From these, Lightning and many scripts would take the user's job for a rank that srun has started.
_TASK_VARIABLES = ("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_PROCID", "SLURM_LOCALID")
_KEPT = ("device", "allocator", "allocator_source", "peak_live_bytes", "peak_reserved_bytes", "versions")


class RunOnNode(Checkpointable):
    """submitit requeues a job of this class when it runs out of time, up to `hydra.launcher.max_num_timeout` times."""

    def __init__(self, flags: list[str]) -> None:
        self.flags = flags  # `-v`, if the sweep has it

    def __call__(self, composed: Composed) -> None:
        with logging_if_asked(self.flags):
            _run_on_node(composed)


def _run_on_node(composed: Composed) -> None:
    for name in _TASK_VARIABLES:
        os.environ.pop(name, None)
    try:
        (trial,) = check_trials([composed]).trials  # resolved here, against this node's GPU and RAM
    except BadInput as error:
        composed.folder.mkdir(parents=True, exist_ok=True)
        refused = Run(Ending(How.FAILED, f"on its node: {error}"), {})
        write_result(composed.folder, conclude(None, [refused]).to_result())
    else:
        try:
            if not _run_to_its_end(trial):
                return  # the scheduler may start this job again
        except UncompletedJobError:  # submitit raises it from a signal handler
            write_cut_short(trial, STOPPED_BY_USER, OutOfTime())
        except Exception as error:
            write_cut_short(trial, Ending(How.FAILED, f"on its node: {error!r}"))
    (composed.folder / LEFT).touch()


def _run_to_its_end(trial: Trial) -> bool:
    with deferred_signals() as stop:
        process, result, is_whole = start_trial(trial, {}), None, False
        try:
            while not stop and (result := process.poll()) is None:
                time.sleep(0.2)
            is_whole = result is not None and not stop
        finally:
            if not is_whole:
                process.interrupt()
                write_cut_short(trial, STOPPED_BY_USER)
    if result and is_whole and trial.spec.job:
        keep_checksums(trial.folder, result)
    return is_whole


def write_cut_short(trial: Trial, ending: Ending, *findings: Finding) -> Result:
    """Keeps only the peak so far: a scheduler signals the user's job too, which may then end as if it were done."""
    so_far = figures_of({key: value for key, value in (read_result(trial.folder) or {}).items() if key in _KEPT})
    trial.folder.mkdir(parents=True, exist_ok=True)  # its job may never have started
    run = Run(ending, trial.spec.first_figures() | so_far, findings)
    return write_result(trial.folder, conclude(trial.spec, [run]).to_result())
