"""Prepares command-line overrides for Hydra, and words Hydra's refusals."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from importlib.resources import files

from hydra.errors import MissingConfigException, OverrideParseException
from omegaconf import OmegaConf

from ..devices import discover
from .errors import BadInput
from .keys import GROUPS, unknown_key

_TEXT_KEYS = ("prompt", "workload.args")  # commas are part of the text, even in a sweep
_NAME_KEYS = (
    "prompt_file",
    "model.name",
    "workload.path",
    "allocator.plan",
    "mlflow.experiment",
)  # in a sweep, commas separate names


@functools.cache
def top_level_keys() -> frozenset[str]:
    """With mlflow's own keys spelled out."""
    config = OmegaConf.create(files("alloclab.conf").joinpath("config.yaml").read_text())
    keys = {*map(str, config), *GROUPS, "experiment", *(f"mlflow.{key}" for key in config["mlflow"])}  # pyright: ignore
    return frozenset(keys - {"defaults", "hydra", "mlflow"})


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def quote(text: str) -> str:
    """As a string in Hydra's grammar that OmegaConf will not interpolate."""
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    return "'" + re.sub(r"(\\*)('|\Z)", lambda match: match[1] * 2 + ("\\'" if match[2] else ""), text) + "'"


def _is_quoted(value: str) -> bool:
    string = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
    return re.fullmatch(rf"{string}(?:,{string})*", value, re.DOTALL) is not None


def prepare(arguments: Sequence[str]) -> list[str]:
    sweep = bool({"-m", "--multirun"} & set(arguments))
    prepared = []
    for argument in arguments:
        if argument.startswith("-") or "=" not in argument or key_of(argument).startswith(("hydra.", "hydra/")):
            prepared.append(argument)
            continue
        key, (head, _, value) = key_of(argument), argument.partition("=")
        is_list = key == "workload.args" and value.startswith("[")
        if key in _TEXT_KEYS + _NAME_KEYS and value != "null" and not _is_quoted(value) and not is_list:
            value = ",".join(map(quote, value.split(",") if sweep and key in _NAME_KEYS else [value]))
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
    if set(chosen) <= {"device=auto"} and not discover.can_host_virtual() and not discover.real_gpus():
        first = next((i for i, each in enumerate(arguments) if "=" in each and each[0] != "-"), len(arguments))
        return [*arguments[:first], "model=smollm2_135m", *arguments[first:]]
    return arguments


def refusal(error: Exception) -> BadInput:
    """One message for an error that Hydra or OmegaConf raised while composing."""
    first = str(error).strip().splitlines()[0]
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        return BadInput(f"{group}={name} is not allowed: {group} must be one of {', '.join(error.options)}")
    if isinstance(error, OverrideParseException):
        return BadInput(f"cannot read {error.override!r}: write KEY=VALUE, or see --help for the commands ({first})")
    if ambiguous := re.match(r"Ambiguous value for argument '\+*(.*)'", first):
        return BadInput(f"{ambiguous[1]} gives several values: add -m to sweep over them")
    return BadInput(" ".join(str(error).split()))
