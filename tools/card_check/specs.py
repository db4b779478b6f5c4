"""The specs of the check's trials. A borrowed machine may have no Hydra, so they are made from the presets alone."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from alloclab.devices.presets import preset, read_conf
from alloclab.experiments.config.composed import Composed
from alloclab.experiments.config.resolve import resolve
from alloclab.trials.keys import GROUPS, lookup
from alloclab.trials.records.spec import TrialSpec

_USUAL = {"device": "cuda", "allocator": "caching", "model": "llama3_8b", "runtime": "layerwise"}
_USUAL |= {"workload": "inference", "rerun_uncapped": False}
# Four of Llama 3.1 8B's layers: its kernels and workspaces, in 6 GiB and in seconds. Every card has float16.
FOUR_LAYERS = {"model.config.num_hidden_layers": 4, "chunk": 1024, "dtype": "float16", "budget": "7GiB"}


def spec_of(settings: dict[str, Any], folder: Path) -> TrialSpec:
    given, settings = list(settings), _USUAL | settings
    choices = {group: settings[group] for group in GROUPS}
    config = read_conf("config.yaml") | {group: preset(group, name) for group, name in choices.items()}
    config |= {"chunk": config["chunk_size"], "tokens": config["model"]["tokens"]}
    for key in settings.keys() - set(GROUPS):
        parent, _, name = key.rpartition(".")
        (lookup(config, parent) if parent else config)[name] = settings[key]
    return resolve(Composed(config, choices, given, folder))
