"""alloclab from Python, for notebooks, benchmarks and optimizers. Call it from the main thread."""

from __future__ import annotations

import importlib
from pathlib import Path

from ..trials.errors import BadInput
from ..trials.records.result import Result
from .commands import COMMANDS
from .config.compose import compose_all
from .config.trials import Trial, check_trials
from .config.user_command import without_secrets
from .reports.terminal import print_line, print_summary
from .reports.trial_picture import draw_trial
from .sweeps.local import run_trials
from .verbose import logging_if_asked

__all__ = ["BadInput", "command", "picture", "run", "show"]


def run(*overrides: str) -> list[Result]:
    """Takes the command line's arguments, `-m` included. Without `-v` it prints nothing. It logs nothing to MLflow.

    Each result also has its trial's `name`, `params` and `folder`.
    """
    results: dict[Path, Result] = {}

    def ended(trial: Trial, result: Result) -> None:
        results[trial.folder] = result | {"name": trial.name, "params": trial.params, "folder": str(trial.folder)}

    with logging_if_asked(without_secrets(overrides)) as arguments:
        trial_set = check_trials(compose_all(arguments))
        run_trials(trial_set.trials, trial_set.jobs, lambda _: None, ended, (), more_to_come=True)
    return [results[trial.folder] for trial in trial_set.trials]


def show(result: Result, name: str | None = None, *, brief: bool = False) -> None:
    """Prints a result's summary, or with `brief` its line in a sweep."""
    (print_line if brief else print_summary)(result.get("name", "") if name is None else name, result)


def picture(result: Result) -> Path | None:
    """The `memory.png` of one of `run`'s results. None if it has no trace."""
    return draw_trial(Path(result["folder"]))


def command(*arguments: str) -> int:
    """Does all that `alloclab ARGUMENTS` does, and returns its exit code. Bad input raises BadInput."""
    name, *rest = arguments if arguments and arguments[0] in COMMANDS else ("run", *arguments)
    if name == "exec" and "--" in rest:
        raise BadInput("exec would replace this Python with the job: run it in a shell, or through subprocess")
    with logging_if_asked(rest) as others:
        return importlib.import_module(f".commands.{name}", __package__).main(others)
