"""One trial's config as plain data. Hydra composes it from a command line; every other one is derived here.

`fit` sizes some fifty configs for each answer. Hydra takes 105 ms of CPU to compose one, and `changed` takes 1.3 ms.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...devices.presets import choices_of, preset, read_conf
from ...trials.keys import GROUPS

_NOT_KEYS = ("defaults", "hydra")


@dataclass
class Composed:
    config: dict[str, Any]
    choices: dict[str, str]  # group -> the option chosen
    given: list[str]  # the keys that were overridden
    folder: Path
    sweep_folder: Path | None
    overrides: list[str] = field(default_factory=list)  # as a single trial's command line would have them
    number: int = 0  # its place in Hydra's sweep
    remote: bool = False  # it will run on another machine, which may have a GPU though this one has none
    declared: set[str] = field(default_factory=set)  # the options that its choices have
    stray: set[str] = field(default_factory=set)  # options that were given and that they lack

    def changed(self, changes: Mapping[str, Any]) -> Composed:
        """As if these overrides had been given too. Their values are names, numbers and flags."""
        config, choices = copy.deepcopy(self.config), dict(self.choices)
        for group in [key for key in changes if key in GROUPS]:
            before = preset(group, choices[group]) if choices.get(group) in choices_of(group) else config.get(group, {})
            kept = {  # what the command line or an experiment set
                key: value
                for key, value in config.get(group, {}).items()
                if f"{group}.{key}" in self.given or value != before.get(key)
            }
            config[group], choices[group] = preset(group, changes[group]) | kept, changes[group]
            if group == "model" and "tokens" not in self.given:
                config["tokens"] = config["model"]["tokens"]
        for key in [key for key in changes if key not in GROUPS]:
            _assign(config, key, changes[key])
            if key == "chunk_size" and "chunk" not in [*self.given, *changes]:
                config["chunk"] = changes[key]
        overrides = [each for each in self.overrides if each.partition("=")[0] not in changes]
        overrides += [f"{key}={_as_typed(value)}" for key, value in changes.items()]
        overrides.sort(key=lambda each: each.startswith("-"))  # Hydra takes no flag between two overrides
        given = list(dict.fromkeys([*self.given, *changes]))
        return replace(self, config=config, choices=choices, given=given, overrides=overrides)


def defaults(folder: Path) -> Composed:
    """What an empty command line gives, for machines that have no Hydra."""
    primary = read_conf("config.yaml")
    listed = {group: name for entry in primary["defaults"] if isinstance(entry, dict) for group, name in entry.items()}
    config = {key: value for key, value in primary.items() if key not in _NOT_KEYS}
    config["chunk"] = config["chunk_size"]
    chosen = Composed(config, {}, [], folder, None).changed({group: listed[group] for group in GROUPS})
    return replace(chosen, given=[], overrides=[])


def _assign(config: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    for parent in parents:
        config = config[parent]
    config[last] = value


def _as_typed(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
