"""What transformers' and diffusers' loaders have in common when a checkpoint is not on this machine."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any

from ..hooks import Hooks
from .wrapping import Arguments

ABSENT = "\0absent.safetensors"  # in place of a checkpoint's path; no file can have this name
_LFS_POINTER = b"version https://git-lfs"


def are_here(files: Iterable[str | os.PathLike[str]]) -> bool:
    """Whether all exist, and none is the pointer that a clone without Git LFS has in its place."""
    for path in files:
        if not os.path.isfile(path):
            return False
        with open(path, "rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                return False
    return True


def whole_shape(parameter: Any) -> tuple[int, ...]:
    """Under DeepSpeed's ZeRO-3 a parameter is empty from the start."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def note_absence(hooks: Hooks, name: object) -> None:
    hooks.found("weights_absent", name=str(name))


def quantize_while_loading(hooks: Hooks, quantizer: Any) -> None:
    """A config does not tell how a quantized checkpoint is laid out, but bitsandbytes can make the same layers."""
    if not quantizer.pre_quantized:
        return
    method = quantizer.quantization_config.quant_method
    if method != "bitsandbytes":
        hooks.refuse("quantized_checkpoint", method=getattr(method, "value", method))
    quantizer.pre_quantized = False
    hooks.found("quantized_while_loading")


def offload_to_host_only(hooks: Hooks, choose_devices: Callable[[], Any], arguments: Arguments) -> Any:
    """The device map. The card's memory is the same whether the rest of a model waits on a disk or in host RAM."""
    device_map = choose_devices()
    if not isinstance(device_map, dict):
        return device_map
    off_the_card = [name for name, device in device_map.items() if str(device) in ("cpu", "disk")]
    if off_the_card and isinstance(arguments["device_map"], str):
        hooks.found(
            "offloaded_model",
            device_map=arguments["device_map"],
            model=type(arguments["model"]).__name__,
            first=off_the_card[0] or "its first layer",
        )
    return {name: "cpu" if name in off_the_card else device for name, device in device_map.items()}
