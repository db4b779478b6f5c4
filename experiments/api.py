"""Trials from Python, without MLflow: for benchmarks and notebooks."""

from __future__ import annotations

from pathlib import Path

from ..trials.records.result import Result
from .config.compose import compose_all
from .config.trials import Trial, check_trials
from .config.user_command import without_secrets
from .sweeps.local import run_trials


def run(*overrides: str) -> list[Result]:
    """Takes the command line's arguments, `-m` included. Each result also has its trial's `params` and `folder`."""
    trial_set = check_trials(compose_all(without_secrets(overrides)))
    results: dict[Path, Result] = {}

    def ended(trial: Trial, result: Result) -> None:
        results[trial.folder] = result

    run_trials(trial_set.trials, trial_set.jobs, lambda _: None, ended, (), more_to_come=True)
    return [results[trial.folder] | {"params": trial.params, "folder": str(trial.folder)} for trial in trial_set.trials]
