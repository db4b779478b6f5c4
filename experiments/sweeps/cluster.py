"""Runs a sweep's trials as jobs of submitit, under Slurm or on this machine.

Nodes write their trial folders, which must be on a shared file system. This process watches the folders, and is the
only one that talks to MLflow.
"""

from __future__ import annotations

import logging
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import submitit

from ...trials.errors import BadInput
from ...trials.findings.settings import JobLost
from ...trials.records.files import INPUTS, LEFT, SPEC, read_result
from ...trials.records.result import Result
from ...trials.rehearsal.inputs import save_variables_of_this_shell
from ...trials.run import STOPPED_BY_USER
from ..config.composed import Composed
from ..config.trials import Trial
from ..reports.terminal import say, wrapped
from .on_node import RunOnNode, write_cut_short
from .progress import ProgressLine

_ASK_EVERY_S, _ANSWER_S = 10, 30  # of the scheduler, which others share
_FILES_LAG_S = 60  # how long NFS may hide a file that a node has written
_GONE = "GONE"  # Slurm forgets a job some minutes after its end, and at once if it was cancelled while waiting
_ENDINGS = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"}
_ENDINGS |= {"PREEMPTED", "TIMEOUT", _GONE}
_SHARED = ("name", "timeout_min", "mem_gb", "nodes", "cpus_per_task", "gpus_per_node", "tasks_per_node")
_SHARED += ("stderr_to_stdout",)  # submitit takes these as they are, and every other setting after `slurm_`

_log = logging.getLogger(__name__)


def run_as_jobs(
    configs: Sequence[Composed],
    trials: Sequence[Trial],
    _at_once: int | None,
    started: Callable[[Trial], None],
    ended: Callable[[Trial, Result], None],
    stop: Sequence[int],
) -> None:
    """Returns when every trial has ended, or soon after `stop` gets an entry. `configs` are the whole sweep's."""
    jobs = _submit(configs, trials) if trials else {}  # those without a result, by their trial's folder
    begun: set[Path] = set()
    over: dict[Path, tuple[str, float]] = {}  # how a job ended, and when that was first seen
    asked_at = time.monotonic()
    with ProgressLine(len(trials)) as progress:
        try:
            while jobs and not stop:
                time.sleep(0.2)
                if time.monotonic() > asked_at + _ASK_EVERY_S:
                    states, asked_at = _endings(jobs), time.monotonic()
                    over = {folder: over.get(folder, (state, asked_at)) for folder, state in states.items()}
                for trial in [each for each in trials if each.folder in jobs]:
                    if trial.folder not in begun and (trial.folder / SPEC).exists():
                        begun.add(trial.folder)
                        started(trial)
                    if result := _result_of(trial, jobs[trial.folder], over.get(trial.folder)):
                        del jobs[trial.folder]
                        progress.hide()
                        ended(trial, result)
                running = [("running", each.name, 0) for each in trials if each.folder in jobs and each.folder in begun]
                progress.show(len(trials) - len(jobs), running or [("waiting", "for a node", 0)])
        finally:
            progress.hide()
            _cancel(list(jobs.values()))
    for trial in [each for each in trials if each.folder in jobs and each.folder in begun]:
        ended(trial, write_cut_short(trial, STOPPED_BY_USER))


def _submit(configs: Sequence[Composed], trials: Sequence[Trial]) -> dict[Path, Any]:
    by_folder, for_nodes = {each.folder: each for each in configs}, []
    for trial in trials:
        for stale in (LEFT, SPEC):
            (trial.folder / stale).unlink(missing_ok=True)
        composed = by_folder[trial.folder]
        config = composed.config | {"min_budget": trial.config["min_budget"]}  # which depends on the whole sweep
        for_nodes.append(replace(composed, config=config, launcher=None, compose_with=None))
    task = RunOnNode(["-v"] if _log.isEnabledFor(logging.INFO) else [])
    try:
        jobs = _executor(dict(configs[0].launcher or {})).map_array(task, for_nodes)
    except (RuntimeError, NameError, ValueError) as error:  # sbatch's refusal, no Slurm, or a wrong setting
        raise BadInput(" ".join(str(error).split())[:500]) from error
    for trial, job in zip(trials, jobs, strict=True):
        _log.info("submitted %s as job %s", trial.name, job.job_id)
    return {trial.folder: job for trial, job in zip(trials, jobs, strict=True)}


def _executor(settings: dict[str, Any]) -> submitit.AutoExecutor:
    """From the settings of Hydra's launcher, which would itself give up on all jobs at the first that fails."""
    cluster = "slurm" if settings.pop("_target_").endswith("SlurmLauncher") else "local"
    requeues = {"slurm_max_num_timeout": settings.pop("max_num_timeout")} if cluster == "slurm" else {}
    executor = submitit.AutoExecutor(settings.pop("submitit_folder"), cluster, **requeues)
    executor.update_parameters(**{key if key in _SHARED else f"{cluster}_{key}": settings[key] for key in settings})
    return executor


def _result_of(trial: Trial, job: Any, over: tuple[str, float] | None) -> Result | None:
    """None while its job may still give one."""
    if (trial.folder / LEFT).exists() and (result := read_result(trial.folder)):
        save_variables_of_this_shell(trial.folder / INPUTS)
        return result
    if over is None:
        return None
    state, since = over
    if state in ("COMPLETED", _GONE) and time.monotonic() < since + _FILES_LAG_S:
        return None
    log = str(job.paths.stderr) if job.paths.stderr.exists() else ""
    how = "left the queue" if state == _GONE else f"ended as {state}"
    return write_cut_short(trial, STOPPED_BY_USER, JobLost(job.job_id, how, trial.name, log))


def _endings(jobs: Mapping[Path, Any]) -> dict[Path, str]:
    """How each job that is over has ended. None is over while Slurm does not answer.

    submitit would ask `sacct`, which needs Slurm's accounting, and as seldom as once in ten minutes.
    """
    if not any(isinstance(job, submitit.SlurmJob) for job in jobs.values()):
        return {folder: job.state for folder, job in jobs.items() if job.done()}
    listing = _ask("squeue", "--me", "--all", "--states=all", "--array", "--noheader", "--format=%i %T")
    if listing is None:
        return {}
    known = dict(line.split() for line in listing.splitlines() if len(line.split()) == 2)
    states = {folder: known.get(job.job_id, _GONE) for folder, job in jobs.items()}
    return {folder: state for folder, state in states.items() if state in _ENDINGS}


def _cancel(jobs: Sequence[Any]) -> None:
    ids = [job.job_id for job in jobs if isinstance(job, submitit.SlurmJob)]
    if not ids:
        for job in jobs:
            job.cancel()
    elif _ask("scancel", *ids) is None:
        text = f"Slurm did not answer. Cancel the rest with: scancel {' '.join(ids)}"
        say(("warning: ", "yellow"), wrapped(text), stderr=True)


def _ask(*command: str) -> str | None:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=_ANSWER_S, check=True).stdout
    except subprocess.SubprocessError:
        return None
