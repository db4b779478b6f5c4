"""Runs a sweep's trials through a Hydra launcher, such as submitit's for Slurm.

Nodes write their trial folders, which must be on a shared file system. This process watches the folders, and is the
only one that talks to MLflow.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from omegaconf import DictConfig

from ...trials.errors import BadInput
from ...trials.records.files import SPEC, read_result, write_result
from ...trials.records.result import Result
from ...trials.records.spec import INTERRUPTED
from ..config.compose import current_config, run_hydra
from ..config.quoting import quote
from ..config.trials import Trial, check_trials
from ..config.user_command import attach_command, split_command, with_implied_workload
from .local import Runner, start_trial

_LEFT, _STOP = ".left-node", ".stop"


def split_launcher(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The arguments that describe the sweep, and those that say where it runs."""
    launcher = [each for each in arguments if each.lstrip("+").startswith(("hydra/launcher=", "hydra.launcher."))]
    if "hydra/launcher=basic" in launcher:
        return list(arguments), []
    return [each for each in arguments if each not in launcher], launcher


def _on_node(config: DictConfig, wanted: set[Path], stop_file: Path, command: list[str]) -> None:
    composed = current_config(config)
    attach_command(composed, command)
    if composed.folder not in wanted or stop_file.exists():
        return
    try:
        process = start_trial(check_trials([composed]).trials[0], {})  # resolved here, against this node's GPU and RAM
    except BadInput as error:
        write_result(composed.folder, {"status": "failed", "reason": f"on its node: {error}"})
    else:
        while process.poll() is None:
            if stop_file.exists():
                process.interrupt()
            time.sleep(0.2)
    (composed.folder / _LEFT).touch()


def launched_by_hydra(arguments: Sequence[str]) -> Runner:
    ours, command = split_command(arguments)
    ours = with_implied_workload(ours, command)

    def run(
        trials: Sequence[Trial],
        _at_once: int | None,
        started: Callable[[Trial], None],
        ended: Callable[[Trial, Result], None],
        stop: Sequence[int],
    ) -> None:
        if not trials:
            return
        waiting, begun, errors = {trial.folder: trial for trial in trials}, set(), []
        wanted, sweep_folder = set(waiting), trials[0].folder.parent
        stop_file = sweep_folder / _STOP
        for stale in (stop_file, *(folder / name for folder in wanted for name in (_LEFT, SPEC))):
            stale.unlink(missing_ok=True)

        def launch() -> None:
            where = f"hydra.sweep.dir={quote(str(sweep_folder))}"
            try:
                run_hydra(lambda config: _on_node(config, wanted, stop_file, command), [*ours, where])
            except BaseException as error:
                errors.append(error)

        (thread := threading.Thread(target=launch, daemon=True)).start()
        launching = True
        while launching and not stop:
            thread.join(0.2)
            launching = thread.is_alive()
            for folder, trial in list(waiting.items()):
                if folder not in begun and (folder / SPEC).exists():
                    begun.add(folder)
                    started(trial)
                if (folder / _LEFT).exists() and (result := read_result(folder)):
                    ended(waiting.pop(folder), result)
        if errors and isinstance(errors[0], BadInput) and not begun:
            raise BadInput(f"{errors[0]}. For submitit, install alloclab's `slurm` extra")
        if waiting:
            stop_file.touch()
        reason = INTERRUPTED if stop else f"the launcher gave no result: {errors[0] if errors else 'it ended'}"[:500]
        for folder, trial in waiting.items():
            if folder in begun or not stop:
                ended(trial, write_result(folder, {"status": "failed", "reason": reason, **trial.spec.first_fields()}))

    return run
