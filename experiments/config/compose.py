"""From a command line to the config of each of its trials, before any of them runs."""

from __future__ import annotations

import argparse
import functools
import itertools
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Glob
from hydra.types import RunMode
from omegaconf import OmegaConf

from ...trials.errors import BadInput
from ...trials.keys import unknown_key
from .composed import Composed
from .composer import Composer, initialized, parse
from .overrides import in_our_words, is_hydras, key_of, other_sweeper, prepare, with_small_model
from .quoting import quote
from .user_command import split_command, with_implied_workload

MOST_TRIALS = 10_000


def compose_all(arguments: Sequence[str], *, may_launch: bool = False) -> list[Composed]:
    """Also makes the folder of the trial, or of the sweep."""
    ours, command = split_command(arguments)
    flags = _flags(ours)
    own_files = bool(flags.config_dir) or "hydra.searchpath" in map(key_of, flags.overrides)
    with in_our_words():
        overrides = prepare(with_implied_workload(flags.overrides, command), sweep=flags.multirun, own_files=own_files)
        overrides = with_small_model(overrides)
        fixed = [each for each in overrides if not parse(each).is_sweep_override()]
        composer = Composer(fixed, flags.config_dir, command)
        settings = composer.written([])["hydra"]
        _refuse_job_settings(settings)
        is_sweep = flags.multirun or settings["mode"] == RunMode.MULTIRUN
        trials = _sweep(composer, overrides, settings) if is_sweep else [_single(overrides)]
        found = [composer.trial(each, number) for number, each in enumerate(trials)]
        first = OmegaConf.create(composer.written(trials[0]))  # one config, in which ${now} has one value
        folder = Path(str(first.hydra.sweep.dir if is_sweep else first.hydra.run.dir)).absolute()
        is_launched = is_sweep or "hydra/launcher" in map(key_of, overrides)  # an experiment's is for its sweep only
        launcher = _launcher(first.hydra, may_launch=may_launch and is_sweep) if is_launched else None
    for key in sorted({key for composed in found for key in composed.stray} - composer.declared):
        group = key.partition(".")[0]
        raise unknown_key(key, (each for each in composer.declared if each.startswith(f"{group}.")))
    folder.mkdir(parents=True, exist_ok=True)
    if not is_sweep:
        return [replace(found[0], folder=Path(os.path.abspath(folder)))]
    return [replace(each, folder=folder / each.folder, sweep_folder=folder, launcher=launcher) for each in found]


@contextmanager
def composed_aside(arguments: Sequence[str], *, may_launch: bool = False) -> Iterator[list[Composed]]:
    """As `compose_all`, with the trials' folders in a temporary one, so that nothing is left behind."""
    ours = split_command(arguments)[0]
    with tempfile.TemporaryDirectory(prefix="alloclab-") as folder:
        places = [f"hydra.{mode}.dir={quote(os.path.join(folder, mode))}" for mode in ("run", "sweep")]
        yield compose_all([*ours, *places, *arguments[len(ours) :]], may_launch=may_launch)


@functools.cache
def defaults(folder: Path) -> Composed:
    """What the files give, with no override."""
    return replace(Composer([]).trial([]), folder=folder)


def _flags(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="alloclab", add_help=False)
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-cd", "--config-dir")
    flags, flags.overrides = parser.parse_known_args(arguments)
    if unknown := [each for each in flags.overrides if each.startswith("-")]:
        raise BadInput(f"unknown option {unknown[0]}: see --help")
    return flags


def _refuse_job_settings(settings: Any) -> None:
    """Hydra composes a trial and never runs it, so these would have no effect."""
    if settings["job"]["env_set"]:
        raise BadInput("hydra.job.env_set is not supported: export the variables in your shell, or put them after --")
    if settings["job"]["chdir"]:
        raise BadInput("hydra.job.chdir is not supported: a job runs in the folder where you start alloclab")
    if settings["callbacks"]:
        raise BadInput("hydra.callbacks is not supported: use alloclab.experiments.api to act on a trial's result")


def _single(overrides: Sequence[str]) -> list[str]:
    if swept := [each for each in overrides if parse(each).is_sweep_override()]:
        raise BadInput(f"{swept[0]} gives several values: add -m to sweep over them")
    return list(overrides)


def _sweep(composer: Composer, overrides: Sequence[str], settings: Any) -> list[Sequence[str]]:
    """Each trial's overrides. An experiment lists its own in `hydra.sweeper.params`."""
    if not settings["sweeper"]["_target_"].endswith(".BasicSweeper"):
        raise other_sweeper(settings["runtime"]["choices"]["hydra/sweeper"])
    listed = [f"{key}={value}" for key, value in (settings["sweeper"]["params"] or {}).items()]
    by_key = {key_of(each): each for each in [*listed, *overrides]}
    if "experiment" in by_key:
        by_key["hydra.mode"] = "hydra.mode=RUN"  # or the experiment would make a sweep of one trial's command
    columns = [_values(composer, each) for each in by_key.values()]
    if not 0 < (count := math.prod(map(len, columns))) <= MOST_TRIALS:
        fault = "more: list fewer values" if count else "none: a range or a glob is empty"
        raise BadInput(f"a sweep may have up to {MOST_TRIALS:,} trials, and this has {fault}")
    return list(itertools.product(*columns))


def _values(composer: Composer, text: str) -> list[str]:
    """An override for each value. A list that is too long is cut short, so that it is soon refused."""
    if not (override := parse(text)).is_sweep_override():
        return [text]
    if is_hydras(text) or not override.is_discrete_sweep():
        raise BadInput(f"{text} cannot be swept: only a list, a range or a glob of a trial's settings can")
    if isinstance(glob := override.value(), Glob):
        with initialized():
            loader = GlobalHydra.instance().config_loader()
            names = loader.get_group_options(key_of(text), config_name="config", overrides=[composer.search_path])
        return [f"{key_of(text)}={quote(name) if name[0].isdigit() else name}" for name in glob.filter(names)]
    values = itertools.islice(override.sweep_string_iterator(), MOST_TRIALS + 1)
    return [f"{override.get_key_element()}={value}" for value in values]


def _launcher(settings: Any, *, may_launch: bool) -> Any:
    """The launcher's settings, or None if the trials run here."""
    name = settings.runtime.choices["hydra/launcher"]
    if name == "basic":
        return None
    if name not in ("submitit_slurm", "submitit_local"):
        raise BadInput(f"hydra/launcher={name} is not supported: use submitit_slurm or submitit_local")
    if not may_launch:
        hint = "add -m. It is not for fit, check, or `run` in Python"
        raise BadInput(f"hydra/launcher={name} works only for a sweep: {hint}")
    if (settings.launcher.nodes, settings.launcher.tasks_per_node) != (1, 1):
        raise BadInput("a trial is one task on one node: leave hydra.launcher.nodes and tasks_per_node at 1")
    return OmegaConf.to_container(settings.launcher, resolve=True)
