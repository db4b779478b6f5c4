"""bitsandbytes runs as it is. It quantizes the layers of an absent checkpoint, and its paged state is reported."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from ..hooks import Hooks
from .parts import Parts

RELEASES = ("bitsandbytes 0.51.0",)


def install(parts: Parts) -> None:
    if parts.shapes_only:
        parts.hooks.at_end.append(functools.partial(_record_managed_memory, parts.hooks))


def quantize_while_loading(hooks: Hooks, quantizer: Any) -> None:
    """A config does not tell how a quantized checkpoint is laid out, but bitsandbytes can make the same layers."""
    if not quantizer.pre_quantized:
        return
    method = quantizer.quantization_config.quant_method
    if method != "bitsandbytes":
        hooks.refuse("quantized_checkpoint", method=getattr(method, "value", method))
    quantizer.pre_quantized = False
    hooks.found("quantized_while_loading")


def _record_managed_memory(hooks: Hooks) -> None:
    """Paged optimizers keep their state there."""
    gpu = hooks.measurement.gpu
    assert gpu is not None
    gpu.library.vgpu_peak_managed_bytes.restype = ctypes.c_uint64
    if size_bytes := gpu.library.vgpu_peak_managed_bytes():
        room_bytes = gpu.device.total_bytes - gpu.device.context_bytes
        hooks.figures["managed_bytes"] = size_bytes
        hooks.found("managed_memory", size_bytes=size_bytes, room_bytes=room_bytes)
