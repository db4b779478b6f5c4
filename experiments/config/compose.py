"""Has Hydra compose every trial of a command, before any of them runs."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..errors import BadInput
from .composed import Composed
from .keys import GROUPS, lookup, unknown_key
from .overrides import key_of, prepare, refusal, top_level_keys
from .quoting import NAME_KEYS, TEXT_KEYS, override_for, quote
from .user_command import attach_command, split_command, with_implied_workload


@functools.cache
def _options_by_group(choices: tuple[tuple[str, str], ...]) -> dict[str, frozenset[str]]:
    """The keys that the chosen files declare. They are composed together, since each call to Hydra is slow."""
    files = hydra.compose(overrides=[f"+{group}={quote(choice)}" for group, choice in choices])
    return {group: frozenset(files[group]) for group, _ in choices}


def _tidy(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _tidy(item) for key, item in value.items()}
    return float(f"{value:.12g}") if isinstance(value, float) else value  # range() yields 0.7999999999999999


def _for_one_trial(override: str, config: dict[str, Any]) -> str:
    """One of Hydra's overrides as it would be typed."""
    key = key_of(override)
    if key in TEXT_KEYS + NAME_KEYS and isinstance(text := lookup(config, key), str):
        return override_for(key, text)
    return override.removeprefix("++")


def current_config(config: DictConfig) -> Composed:
    """Call inside one of Hydra's runs."""
    run = HydraConfig.get()
    values = _tidy(OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
    written = cast(list[str], OmegaConf.to_container(run.overrides.task, resolve=False))  # with each ${ as it was
    overrides = [each for each in written if key_of(each) != "experiment"]
    composed = Composed(
        config=values,
        choices={group: str(run.runtime.choices.get(group)) for group in GROUPS},
        given=[key_of(each) for each in overrides],
        overrides=[_for_one_trial(each, values) for each in overrides],
        folder=Path(run.runtime.output_dir),
        sweep_folder=Path(run.sweep.dir).absolute() if run.mode == RunMode.MULTIRUN else None,
    )
    for group in GROUPS:
        if not isinstance(composed.config.get(group), dict):
            raise BadInput(f"{group} cannot be removed: choose one of its options, which --help lists")
    for group, options in _options_by_group(tuple(composed.choices.items())).items():
        composed.declared |= {f"{group}.{key}" for key in options}
        for key in composed.config[group].keys() - options:
            composed.stray.add(f"{group}.{key}")
            del composed.config[group][key]
    for key in composed.config.keys() - top_level_keys() - {"mlflow"}:
        raise unknown_key(key, top_level_keys())
    return composed


def run_hydra(task: Any, arguments: Sequence[str]) -> None:
    before, sys.argv = sys.argv, [sys.argv[0], *prepare(arguments)]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # raise, instead of printing and exiting with 1
    try:
        cast(Any, hydra.main("pkg://alloclab.conf", "config", version_base="1.3")(task))()
    except (HydraException, OmegaConfBaseException) as error:
        raise refusal(error) from error
    finally:
        sys.argv = before


def compose_all(arguments: Sequence[str]) -> list[Composed]:
    """Empty if Hydra answered the command itself, as for --help."""
    found: list[Composed] = []
    refusals: list[BadInput] = []

    def collect(config: DictConfig) -> None:
        try:
            found.append(current_config(config))
        except BadInput as error:  # raised from here, it would get a line of Hydra's own above it
            refusals.append(error)

    ours, command = split_command(arguments)
    run_hydra(collect, with_implied_workload(ours, command))
    if refusals:
        raise refusals[0]
    for composed in found:
        attach_command(composed, command)
    declared = {key for composed in found for key in composed.declared}
    for key in sorted({key for composed in found for key in composed.stray} - declared):
        raise unknown_key(key, (each for each in declared if each.partition(".")[0] == key.partition(".")[0]))
    return found
