"""The quantized checkpoints that are read: 4-bit integer weights, from compressed-tensors, AWQ or GPTQ."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ..config_fields import Config, UnsupportedModel, quantization_field, require
from .formats import EXACT, Rounding, WeightFormat

_GROUP_SIZES = (8, 16, 32, 64, 128, 256, 512, 1024)
_ZERO = 8  # of a symmetric code, which is stored with this added


class Quantized(UnsupportedModel):
    """The checkpoint is quantized in a way that the runtime does not read."""


def method_of(config: Config, field: str) -> str | None:
    settings: Any = config
    for key in field.split("."):
        settings = settings.get(key)
    if not isinstance(settings, Mapping):
        return None
    names_a_width = settings.get("load_in_4bit") or settings.get("load_in_8bit")  # older configs name no method
    return str(settings.get("quant_method") or ("bitsandbytes" if names_a_width else "")).lower() or None


def quantization_refused(config: Config, field: str, why: str) -> Quantized:
    method = method_of(config, field)
    return Quantized(f"{field} is not supported{f' with {method}' if method else ''}: {why}")


def checkpoint_format(config: Config, modules: Iterable[str]) -> WeightFormat:
    """`modules` are those that we take to be rounded, and is read only if the config is quantized."""
    if not (field := quantization_field(config)):
        return EXACT
    readers = {"compressed-tensors": _compressed_tensors, "awq": _awq, "gptq": _gptq}
    if (method := method_of(config, field)) not in readers or field not in config:
        raise quantization_refused(config, field, "the runtime reads only 4 bits from compressed-tensors, AWQ or GPTQ")
    try:
        return readers[method](config[field], modules)
    except UnsupportedModel as error:
        raise Quantized(f"{field} of {method}: {error}") from error
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise Quantized(f"{field} is not as {method} writes it: {error!r}") from error


def _awq(settings: Mapping[str, Any], modules: Iterable[str]) -> WeightFormat:
    require("version", str(settings.get("format") or settings.get("version", "gemm")).lower(), "gemm")
    require("zero_point", settings.get("zero_point", True), True)
    skipped = [rf"re:(.*\.)?{re.escape(name)}(\.|$)" for name in settings.get("modules_to_not_convert") or ()]
    _refuse_ignored("modules_to_not_convert", skipped, modules)
    return WeightFormat("int4", Rounding(4, None, _group_of(settings)), "awq")


def _gptq(settings: Mapping[str, Any], _modules: Iterable[str]) -> WeightFormat:
    stored_by = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    require("checkpoint_format", stored_by, "gptq", "gptq_v2")
    require("pack_dtype", settings.get("pack_dtype", "int32"), "int32")
    for key in ("lm_head", "dynamic", "modules_in_block_to_quantize", "is_marlin_format"):
        require(key, settings.get(key) or None, None)
    group = _group_of(settings)
    is_reordered = bool(group and settings.get("desc_act") and not settings.get("static_groups"))
    zero = _ZERO if settings.get("sym", True) else None
    return WeightFormat("int4", Rounding(4, zero, group, is_reordered), stored_by)


def _group_of(settings: Mapping[str, Any]) -> int | None:
    require("bits", settings.get("bits", 4), 4)
    require("group_size", group := settings.get("group_size", 128), -1, *_GROUP_SIZES)
    return None if group == -1 else group


def _compressed_tensors(settings: Mapping[str, Any], modules: Iterable[str]) -> WeightFormat:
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
    _refuse_ignored("ignore", settings.get("ignore") or (), modules)
    zero = _ZERO if weights.get("symmetric", True) else None
    return WeightFormat("int4", Rounding(4, zero, group), "compressed-tensors")


def _refuse_ignored(key: str, ignored: Iterable[str], modules: Iterable[str]) -> None:
    names = set(ignored)
    patterns = [re.compile(name.removeprefix("re:")) for name in names if name.startswith("re:")]
    for module in modules:
        if module in names or any(pattern.match(module) for pattern in patterns):
            raise UnsupportedModel(f"{key} leaves {module} unquantized, and all layers must have one format")
