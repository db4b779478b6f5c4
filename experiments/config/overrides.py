"""Prepares command-line overrides for Hydra, and words Hydra's refusals."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Sequence
from importlib.resources import files

from hydra.errors import MissingConfigException, OverrideParseException
from omegaconf import OmegaConf
from yaml import YAMLError

from ...devices import discover
from ...trials.errors import BadInput
from ...trials.keys import GROUPS, unknown_key
from .quoting import NAME_KEYS, is_plain_text, quote, quote_choices
from .spellings import respell
from .user_command import with_overrides

_CONFIG_FLAGS = ("--config-dir", "-cd", "--config-path", "-cp", "--config-name", "-cn")


@functools.cache
def top_level_keys() -> frozenset[str]:
    """With mlflow's own keys spelled out."""
    config = OmegaConf.create(files("alloclab.conf").joinpath("config.yaml").read_text("utf-8"))
    keys = {*map(str, config), *GROUPS, "experiment", *(f"mlflow.{key}" for key in config["mlflow"])}  # pyright: ignore
    return frozenset(keys - {"defaults", "hydra", "mlflow"})


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def config_flags(arguments: Sequence[str]) -> list[str]:
    """Those that say where configs are found. They can follow a trial's overrides."""
    flags = []
    for argument, following in itertools.pairwise([*arguments, ""]):
        if argument in _CONFIG_FLAGS:
            flags.append(f"{argument}={following}")
        elif key_of(argument) in _CONFIG_FLAGS:
            flags.append(argument)
    return [each for each in arguments if key_of(each) == "hydra.searchpath"] + flags


def prepare(arguments: Sequence[str]) -> list[str]:
    sweep = bool({"-m", "--multirun"} & set(arguments))
    named_sweep = "experiment" in map(key_of, arguments)
    own_groups = bool(config_flags(arguments))
    prepared = []
    for argument in arguments:
        if key_of(argument) == "hydra/sweeper" and (name := argument.partition("=")[2]) != "basic":
            raise other_sweeper(name)  # installed or not
        if argument.startswith("-") or "=" not in argument or key_of(argument).startswith(("hydra.", "hydra/")):
            prepared.append(argument)
            continue
        key, (head, _, value) = key_of(argument), argument.partition("=")
        if is_plain_text(head, value, sweep=sweep or named_sweep):
            value = ",".join(map(quote, value.split(",") if sweep and key in NAME_KEYS else [value]))
        elif not (own_groups and key in (*GROUPS, "experiment")):  # the user's own files may have any name
            value = respell(key, value)
        if key in (*GROUPS, "experiment"):
            value = quote_choices(value)
        if key.partition(".")[0] in GROUPS and "." in key:
            # Hydra would end a sweep at the first choice that lacks this option. compose.py checks it instead.
            head = f"++{key}" if head == key else head
        elif key not in top_level_keys():
            raise unknown_key(key, top_level_keys())
        prepared.append(f"{head}={value}")
    return _with_small_model(prepared)


def _with_small_model(arguments: list[str]) -> list[str]:
    """Where device=auto can only mean the CPU, the default model is one that a CPU can run."""
    chosen = [each for each in arguments if key_of(each).partition(".")[0] in ("device", "model", "experiment")]
    if set(chosen) <= {"device=auto"} and not discover.can_host_virtual() and not discover.has_usable_gpu():
        return with_overrides(arguments, ["model=smollm2_135m"])
    return arguments


def other_sweeper(name: str) -> BadInput:
    return BadInput(
        f"hydra/sweeper={name} is not supported: a sweep checks all its trials before any runs, so none can depend on "
        "another's result. List values with -m, search with `fit`, or have the optimizer call "
        "alloclab.experiments.api.run"
    )


def refusal(error: Exception) -> BadInput:
    """One message for an error that Hydra or OmegaConf raised while composing."""
    first = str(error).strip().splitlines()[0]
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        return BadInput(f"{group}={name} is not allowed: {group} must be one of {', '.join(error.options)}")
    if isinstance(error, YAMLError):
        hint = ". Indent with spaces, not tabs" if "'\\t'" in str(error) else ""
        return BadInput(f"a config file is not valid YAML: {' '.join(str(error).split())}{hint}")
    if isinstance(error, OverrideParseException):
        return BadInput(f"cannot read {error.override!r}: write KEY=VALUE, or see --help for the commands ({first})")
    if ambiguous := re.match(r"Ambiguous value for argument '\+*(.*)'", first):
        return BadInput(f"{ambiguous[1]} gives several values: add -m to sweep over them")
    return BadInput(" ".join(str(error).split()))
