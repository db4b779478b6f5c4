"""Has Hydra compose every trial of a command, before any of them runs."""

from __future__ import annotations

import itertools
import os
import pkgutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, cast
from unittest import mock

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from ...trials.errors import BadInput
from ...trials.keys import GROUPS, lookup, unknown_key
from .composed import Composed
from .many_trials import derive_trials, require_few_enough
from .overrides import config_flags, key_of, other_sweeper, prepare, refusal, top_level_keys
from .quoting import NAME_KEYS, TEXT_KEYS, override_for, quote
from .user_command import SEPARATOR, attach_command, split_command, with_implied_workload, with_overrides

_SWEEPER = "hydra._internal.core_plugins.basic_sweeper.BasicSweeper"
_declared: dict[tuple[str, str], frozenset[str]] = {}  # by group and choice


def _options_by_group(choices: dict[str, str]) -> dict[str, frozenset[str]]:
    """The keys that the chosen files declare. New ones are composed together, since each call to Hydra is slow."""
    if new := [pair for pair in choices.items() if pair not in _declared]:
        files = hydra.compose(overrides=[f"+{group}={quote(choice)}" for group, choice in new])
        _declared.update({(group, choice): frozenset(files[group]) for group, choice in new})
    return {group: _declared[group, choice] for group, choice in choices.items()}


def _tidy(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _tidy(item) for key, item in value.items()}
    return float(f"{value:.12g}") if isinstance(value, float) else value  # range() yields 0.7999999999999999


def _resolved(value: Any) -> Any:
    is_node = OmegaConf.is_config(value)
    return _tidy(OmegaConf.to_container(value, resolve=True, throw_on_missing=True) if is_node else value)


def _for_one_trial(override: str, config: dict[str, Any]) -> str:
    """One of Hydra's overrides as it would be typed."""
    key = key_of(override)
    if key in TEXT_KEYS + NAME_KEYS and isinstance(text := lookup(config, key), str):
        return override_for(key, text)
    return override.removeprefix("++")


def current_config(config: DictConfig) -> Composed:
    """Call inside one of Hydra's runs."""
    run = HydraConfig.get()
    written = cast(list[str], OmegaConf.to_container(run.overrides.task, resolve=False))  # with each ${ as it was
    sweep_folder = Path(run.sweep.dir).absolute() if run.mode == RunMode.MULTIRUN else None
    return _composed(config, run.runtime.choices, written, Path(run.runtime.output_dir), sweep_folder)


def _composed(
    config: DictConfig, choices: Any, overrides: Sequence[str], folder: Path, sweep_folder: Path | None
) -> Composed:
    values = {str(key): _resolved(config[key]) for key in config if key != "hydra"}
    composed = Composed(
        config=values,
        choices={group: str(choices.get(group)) for group in GROUPS},
        given=[key_of(each) for each in overrides if key_of(each) not in ("experiment", "hydra.mode")],
        overrides=[_for_one_trial(each, values) for each in overrides],
        folder=folder,
        sweep_folder=sweep_folder,
    )
    for group in GROUPS:
        if not isinstance(composed.config.get(group), dict):
            raise BadInput(f"{group} cannot be removed: choose one of its options, which --help lists")
    for group, options in _options_by_group(composed.choices).items():
        composed.declared |= {f"{group}.{key}" for key in options}
        for key in composed.config[group].keys() - options:
            composed.stray.add(f"{group}.{key}")
            del composed.config[group][key]
    for key in composed.config.keys() - top_level_keys() - {"mlflow"}:
        raise unknown_key(key, top_level_keys())
    return composed


def run_hydra(task: Any, arguments: Sequence[str], *, as_typed: bool = False) -> None:
    before, sys.argv = sys.argv, [sys.argv[0], *(arguments if as_typed else prepare(arguments))]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # raise, instead of printing and exiting with 1
    try:
        cast(Any, hydra.main("pkg://alloclab.conf", "config", version_base="1.3")(task))()
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise refusal(error) from error
    finally:
        sys.argv = before


def _sweeps_trials(launcher: Any, trials: Sequence[Sequence[str]], first_number: int) -> Iterator[Composed]:
    def compose(overrides: Sequence[str]) -> DictConfig:
        return launcher.hydra_context.config_loader.load_sweep_config(launcher.config, list(overrides))

    sweep_folder = Path(launcher.config.hydra.sweep.dir).absolute()
    is_numbered = OmegaConf.to_container(launcher.config.hydra.sweep)["subdir"] == "${hydra.job.num}"  # pyright: ignore
    configs = derive_trials(compose, trials) if is_numbered else map(compose, trials)
    for number, overrides, config in zip(itertools.count(first_number), trials, configs):
        ours = [each for each in overrides if not key_of(each).startswith(("hydra.", "hydra/"))]
        if "experiment" in map(key_of, ours):
            ours.append("hydra.mode=RUN")  # or the experiment would make a sweep of this trial's command
        config.hydra.job.id = config.hydra.job.num = number
        folder = sweep_folder / str(number if is_numbered else config.hydra.sweep.subdir)
        yield replace(_composed(config, config.hydra.runtime.choices, ours, folder, sweep_folder), number=number)


def _require_plain_sweep(config: DictConfig) -> None:
    choices = config.hydra.runtime.choices
    if not config.hydra.sweeper._target_.endswith(".BasicSweeper"):
        raise other_sweeper(choices["hydra/sweeper"])
    if not config.hydra.launcher._target_.endswith(".BasicLauncher"):
        raise BadInput(
            f"hydra/launcher={choices['hydra/launcher']} works only on the command line of a sweep: "
            "not in a config file, for fit or check, or from Python"
        )


def compose_all(arguments: Sequence[str]) -> list[Composed]:
    """Empty if Hydra answered the command itself, as for --help."""
    found: list[Composed] = []
    refusals: list[BadInput] = []

    def collect(config: DictConfig) -> None:
        try:
            found.append(current_config(config))
        except BadInput as error:  # raised from here, it would get a line of Hydra's own above it
            refusals.append(error)

    def collect_sweep(launcher: Any, trials: Sequence[Sequence[str]], initial_job_idx: int) -> list[Any]:
        try:
            found.extend(_sweeps_trials(launcher, trials, initial_job_idx))
        except BadInput as error:
            refusals.append(error)
        return []

    def plain_sweeper(plugins: Plugins, *, config: DictConfig, **context: Any) -> Any:
        _require_plain_sweep(config)
        return instantiate_sweeper(plugins, config=config, **context)

    def split_if_few_enough(overrides: list[Override], batch_size: int | None) -> Any:
        require_few_enough(overrides)
        return split_arguments(overrides, batch_size)

    ours, command = split_command(arguments)
    instantiate_sweeper = Plugins.instantiate_sweeper
    Plugins.instance()  # it loads Hydra's own launcher anew, so it comes before the patch
    split_arguments = pkgutil.resolve_name(_SWEEPER).split_arguments
    with (
        mock.patch("hydra.plugins.sweeper.Sweeper.validate_batch_is_legal"),  # it would compose every trial
        mock.patch("hydra._internal.core_plugins.basic_launcher.BasicLauncher.launch", collect_sweep),
        mock.patch(f"{_SWEEPER}.split_arguments", staticmethod(split_if_few_enough)),
        mock.patch.object(OmegaConf, "save"),  # it would write in the sweep's folder before that is checked
        mock.patch.object(Plugins, "instantiate_sweeper", plain_sweeper),
    ):
        run_hydra(collect, with_implied_workload(ours, command))
    if refusals:
        raise refusals[0]
    for composed in found:
        attach_command(composed, command)
        composed.overrides += config_flags(ours)
    declared = {key for composed in found for key in composed.declared}
    for key in sorted({key for composed in found for key in composed.stray} - declared):
        raise unknown_key(key, (each for each in declared if each.partition(".")[0] == key.partition(".")[0]))
    return found


@contextmanager
def composed_aside(arguments: Sequence[str]) -> Iterator[list[Composed]]:
    """As `compose_all`, with the trials' folders in a temporary one, so that nothing is left behind."""
    ours, command = split_command(arguments)
    with tempfile.TemporaryDirectory(prefix="alloclab-") as folder:
        places = [f"hydra.{mode}.dir={quote(os.path.join(folder, mode))}" for mode in ("run", "sweep")]
        ours = with_overrides([each for each in ours if key_of(each) not in map(key_of, places)], places)
        yield compose_all([*ours, SEPARATOR, *command] if command else ours)
