"""Trials from Python, without MLflow: for benchmarks and notebooks."""

from __future__ import annotations

from pathlib import Path

from .compose import compose_all
from .files import Result
from .plan import make_plan
from .sweep import run_trials


def run(*overrides: str) -> list[Result]:
    """Takes the command line's arguments, `-m` included. Each result also has its trial's `params` and `folder`."""
    plan = make_plan(compose_all(overrides))
    results: dict[Path, Result] = {}
    run_trials(plan.trials, plan.jobs, lambda _: None, lambda trial, result: results.update({trial.folder: result}), ())
    return [results[trial.folder] | {"params": trial.params, "folder": str(trial.folder)} for trial in plan.trials]
