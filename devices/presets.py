"""The YAML files of conf/, for callers that do not use Hydra."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import yaml

from .device import Device
from .units import KIB, MIB, parse_bytes

RATES = ("half_tflops", "float_tflops", "memory_gb_s", "link_gb_s")
SHARES = ("half_share", "float_share", "memory_share", "link_share", "attention_share", "cudnn_attention_share")
MACHINE = ("peer_gb_s", "network_gb_s", "operator_us", "price")

# A context is mostly a stack for each thread that the card can hold. These roughly follow the presets'.
_BASE_CONTEXT_BYTES, _CONTEXT_BYTES_A_THREAD = 100 * MIB, 2.2 * KIB


def read_conf(*path: str) -> dict[str, Any]:
    return yaml.safe_load(files("alloclab.conf").joinpath("/".join(path)).read_text("utf-8"))


def choices_of(group: str) -> list[str]:
    return sorted(file.name.removesuffix(".yaml") for file in files("alloclab.conf").joinpath(group).iterdir())


def preset(group: str, name: str) -> dict[str, Any]:
    """One option of a group, with what it inherits from another."""
    if name not in (choices := choices_of(group)):
        raise ValueError(f"{group} must be one of {', '.join(choices)}, not {name!r}")
    options = read_conf(group, f"{name}.yaml")
    inherited: dict[str, Any] = {}
    for base in options.pop("defaults", ()):
        if base != "_self_":
            inherited |= preset(group, base)
    return inherited | options


def card_from(config: Mapping[str, Any]) -> Device:
    major, minor = str(config["capability"]).split(".")
    memory, context, shared, l2 = (
        parse_bytes(str(config[key])) for key in ("memory", "context", "shared_memory_per_sm", "l2_cache")
    )
    kernels = (int(major), int(minor)), config["sms"], config["threads_per_sm"], shared, l2
    rates = {key: config[key] for key in RATES}
    rates |= {key: config[key] for key in (*SHARES, *MACHINE, "peer_access", "count") if config.get(key) is not None}
    return Device("virtual", config["name"], memory, context, *kernels, **rates)


def virtual_card(name: str) -> Device:
    if (config := preset("device", name))["kind"] != "virtual":
        raise ValueError(f"device must be cuda or a virtual card, not {name!r}")
    return card_from(config)


def virtual_cards() -> dict[str, Device]:
    """Every preset of a card, by its name."""
    configs = {name: preset("device", name) for name in choices_of("device")}
    return {name: card_from(config) for name, config in configs.items() if config["kind"] == "virtual"}


def preset_like(card: Device) -> Device | None:
    """The preset that stands for a real card, if there is one."""
    alike = [each for each in virtual_cards().values() if (each.capability, each.sms) == (card.capability, card.sms)]
    return min(alike, key=lambda each: abs(each.total_bytes - card.total_bytes), default=None)


def expected_context_bytes(card: Device) -> int:
    """For a real card: its preset's, so that the preset predicts it, or an estimate if it has none."""
    if alike := preset_like(card):
        return alike.context_bytes
    return int(_BASE_CONTEXT_BYTES + _CONTEXT_BYTES_A_THREAD * card.sms * card.threads_per_sm) // MIB * MIB
