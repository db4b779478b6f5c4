"""The trials of one command, each with its name and folder."""

from __future__ import annotations

import logging
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...devices import discover
from ...runtime.settings import SCHEDULES
from ...trials.listing import shortened
from ...trials.records.folder import require_sweeps_folder, require_trials_folder
from ...trials.records.spec import TrialSpec
from .composed import Composed
from .prices import PRICE
from .resolve import resolve_with_config
from .user_command import command_suffix

_LONGEST_VALUE, _LONGEST_COMMAND = 40, 60  # in a name

_log = logging.getLogger(__name__)


@dataclass
class Trial:
    name: str
    spec: TrialSpec
    folder: Path
    config: dict[str, Any]  # resolved
    params: dict[str, Any]  # the config, flat, with each group's choice under the group's name
    overrides: list[str]  # that run it alone


@dataclass
class TrialSet:
    trials: list[Trial]
    varying: list[str]  # the keys that differ between trials
    sweep_folder: Path | None  # None for a single trial
    experiment: str
    jobs: int | None  # the key of that name: trials at once, or None for auto


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        elif value is not None:
            flat[prefix + key] = value
    return flat


def _show(value: Any) -> str:
    text = str(value).lower() if isinstance(value, bool) else " ".join(str(value).split())
    return text if len(text) <= _LONGEST_VALUE else f"{text[:18]}...{text[-18:]}"


def _show_command(composed: Composed) -> str:
    return shortened(shlex.join(command_suffix(composed)), _LONGEST_COMMAND)


def _can_measure_need(composed: Composed) -> bool:
    """Allocators are compared by need, so it is measured unless the user said otherwise, or no trace can be had."""
    has_trace = composed.config["trace"] is True and composed.choices["allocator"] != "async"
    return has_trace and "min_budget" not in composed.given and discover.can_host_virtual()


def _choices_that_run(composed: Composed, spec: TrialSpec) -> dict[str, str]:
    """A job may choose its allocator, and a model its runtime."""
    choices = composed.choices | {"allocator": spec.allocator.name}
    return choices | {"runtime": composed.config["runtime"]["schedule"]} if choices["runtime"] in SCHEDULES else choices


def check_trials(configs: Sequence[Composed], *, need_by_default: bool = True) -> TrialSet:
    """Checks every trial, so that bad input anywhere in a sweep is refused before any of it runs."""
    if configs[0].sweep_folder:
        require_sweeps_folder(configs[0].sweep_folder)
    for each in configs:
        require_trials_folder(each.folder)
    specs, resolved = [], []
    compares_allocators = len({str(each.config["allocator"]) for each in configs}) > 1
    for each in configs:
        if need_by_default and compares_allocators and _can_measure_need(each):
            each = replace(each, config=each.config | {"min_budget": True})
        spec, config = resolve_with_config(each)
        specs.append(spec)
        resolved.append(replace(each, config=config))
    params = [
        _choices_that_run(composed, spec) | flatten(composed.config)
        for composed, spec in zip(resolved, specs, strict=True)
    ]
    given = list(dict.fromkeys(key for composed in resolved for key in composed.given))
    varying = [key for key in given if len({str(each[key]) for each in params if key in each}) > 1]
    if len({(each["device"], each.get(PRICE)) for each in params}) == len({each["device"] for each in params}):
        varying = [key for key in varying if key != PRICE]  # it only follows the card
    trials = []
    for composed, spec, flat in zip(resolved, specs, params, strict=True):
        name = " ".join(f"{key}={_show(flat[key])}" for key in varying or given if key in flat)
        name = " ".join(filter(None, [name, "" if varying else _show_command(composed)]))
        if composed.stray and any(trial.params == flat for trial in trials):
            _log.info("leaving out %s, which differs from an earlier trial only in an option that it lacks", name)
            continue
        overrides = [each for each in composed.overrides if each.partition("=")[0] not in composed.stray]
        overrides += command_suffix(composed)
        trials.append(Trial(name or "defaults", spec, composed.folder, composed.config, flat, overrides))
    first = resolved[0].config
    at_once = None if first["jobs"] == "auto" else first["jobs"]
    return TrialSet(trials, varying, resolved[0].sweep_folder, first["mlflow"]["experiment"], at_once)
