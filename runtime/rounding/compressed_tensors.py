"""The one kind of quantized checkpoint that is read: 4-bit integer weights, packed by compressed-tensors."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ..config_fields import Config, UnsupportedModel, quantization_field, require
from .formats import EXACT, Rounding, WeightFormat

METHOD = "compressed-tensors"
_GROUP_SIZES = (8, 16, 32, 64, 128, 256, 512, 1024)
_ZERO = 8  # the library stores a code from -8 to 7 with this added


def checkpoint_format(config: Config, modules: Iterable[str]) -> WeightFormat:
    """`modules` are those that we take to be rounded, and is read only if the config is quantized."""
    if not (field := quantization_field(config)):
        return EXACT
    settings = config.get(field)
    method = settings.get("quant_method") if isinstance(settings, Mapping) else None
    if not isinstance(settings, Mapping) or method != METHOD:
        raise UnsupportedModel(
            f"{field} is not supported{f' with {method}' if method else ''}: use the unquantized model, which "
            f"weight_format=int8 can round, or 4-bit weights in the format of {METHOD}"
        )
    try:
        rounding = _rounding_of(settings)
        _refuse_ignored(settings.get("ignore") or (), modules)
    except UnsupportedModel as error:
        raise UnsupportedModel(f"{field} of {METHOD}: {error}") from error
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise UnsupportedModel(f"{field} is not as {METHOD} writes it: {error!r}") from error
    return WeightFormat("int4", rounding)


def _rounding_of(settings: Mapping[str, Any]) -> Rounding:
    require("format", settings.get("format"), "pack-quantized")
    require("quantization_status", settings.get("quantization_status", "compressed"), "compressed", "frozen")
    require("sparsity_config.format", (settings.get("sparsity_config") or {}).get("format", "dense"), "dense")
    for key in ("kv_cache_scheme", "transform_config"):
        require(key, settings.get(key) or None, None)
    require("the number of config_groups", len(settings["config_groups"]), 1)
    (scheme,) = settings["config_groups"].values()
    require("targets", scheme["targets"], ["Linear"])
    for key in ("input_activations", "output_activations"):
        require(key, scheme.get(key), None)

    weights = scheme["weights"]
    require("type", weights.get("type", "int"), "int")
    require("num_bits", weights.get("num_bits"), 4)
    require("actorder", weights.get("actorder") or None, None, "weight", "static")  # these leave columns in order
    require("strategy", weights.get("strategy"), "group", "channel")
    group = None
    if weights["strategy"] == "group":
        require("group_size", group := weights.get("group_size"), *_GROUP_SIZES)
    return Rounding(4, _ZERO if weights.get("symmetric", True) else None, group)


def _refuse_ignored(ignored: Iterable[str], modules: Iterable[str]) -> None:
    names = set(ignored)
    patterns = [re.compile(name.removeprefix("re:")) for name in names if name.startswith("re:")]
    for module in modules:
        if module in names or any(pattern.match(module) for pattern in patterns):
            raise UnsupportedModel(f"ignore leaves {module} unquantized, and all layers must have one format")
