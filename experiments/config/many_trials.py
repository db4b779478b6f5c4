"""Composes a sweep's trials from a few compositions. Hydra takes a quarter of a second for each.

Hydra composes the first trial, and once more for each other choice of a group. The rest is put together from those.
"""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf, open_dict

from ...trials.errors import BadInput
from ...trials.keys import GROUPS
from .overrides import key_of

MOST_TRIALS = 10_000


def require_few_enough(overrides: Sequence[Override]) -> None:
    """Before Hydra lists them all."""
    swept = {each.key_or_group: each for each in overrides}  # the last of a key counts
    values = (each.sweep_iterator() for each in swept.values() if each.is_discrete_sweep())
    if math.prod(len(list(itertools.islice(each, MOST_TRIALS + 1))) for each in values) > MOST_TRIALS:
        raise BadInput(f"a sweep may have up to {MOST_TRIALS:,} trials, and this has more: list fewer values")


def derive_trials(
    compose: Callable[[Sequence[str]], DictConfig], trials: Sequence[Sequence[str]]
) -> Iterator[DictConfig]:
    """One config for each list of overrides, all of which have the same keys. Use each before asking for the next."""
    parse = functools.cache(OverridesParser.create().parse_override)
    compose_once = functools.cache(compose)
    first = tuple(trials[0])
    swept = [index for index, each in enumerate(first) if any(trial[index] != each for trial in trials)]
    groups = {index: key_of(first[index]) for index in swept if key_of(first[index]) in GROUPS}

    @functools.cache
    def with_only(index: int, override: str) -> DictConfig:
        return compose_once((*first[:index], override, *first[index + 1 :]))

    @functools.cache
    def stands_alone(index: int, override: str) -> bool:
        """Whether the override changes nothing but its own key."""
        if index in groups:
            return _without(with_only(index, override), groups[index]) == _without(compose_once(first), groups[index])
        is_plain_value = not isinstance(parse(override).value(), dict) and not override.startswith("~")
        return is_plain_value and not key_of(override).startswith(("experiment", "hydra"))

    config, chosen = copy.deepcopy(compose_once(first)), {index: first[index] for index in groups}
    OmegaConf.copy_cache(compose_once(first), config)  # so that ${now} stays the same
    for trial in trials:
        if not all(stands_alone(index, trial[index]) for index in swept):
            yield compose(trial)
            continue
        with open_dict(config):
            for index, group in groups.items():
                if chosen[index] != trial[index]:
                    chosen[index], other = trial[index], with_only(index, trial[index])
                    config[group] = other[group]
                    config.hydra.runtime.choices[group] = other.hydra.runtime.choices[group]
            for override in (parse(trial[index]) for index in swept if index not in groups):
                OmegaConf.update(config, override.key_or_group, override.value(), force_add=True)
        yield config


def _without(config: DictConfig, group: str) -> dict[Any, Any]:
    data: Any = OmegaConf.to_container(config)
    return {key: value for key, value in data.items() if key not in ("hydra", group)}
