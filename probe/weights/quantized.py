"""What a result has to say of a job that uses bitsandbytes, whose own code runs unchanged."""

from __future__ import annotations

import ctypes

from ...devices.units import format_bytes
from ...trials.records.result import Result
from ..hooks import Hooks
from ..values.host_values import HostValues

QUANTIZED_WHILE_LOADING = (
    "the model was quantized while it loaded, which briefly holds one layer unquantized; its own checkpoint would not"
)
NO_OUTLIERS = "no activation was taken for an outlier; 8-bit layers keep a 16-bit copy of the few columns that are"


def report_outliers(host_values: HostValues, result: Result) -> None:
    if any(name.startswith("bitsandbytes::int8_") and "_mm" in name for name in host_values.operators):
        result.setdefault("inexact", []).append(NO_OUTLIERS)


def report_managed_memory(hooks: Hooks) -> None:
    """Paged optimizers keep their state there. It cannot run out on the card, so it is no part of the verdict."""
    gpu, result = hooks.session.gpu, hooks.session.result
    assert gpu is not None
    gpu.library.vgpu_peak_managed_bytes.restype = ctypes.c_uint64
    if not (managed_bytes := gpu.library.vgpu_peak_managed_bytes()):
        return
    result["managed_bytes"] = managed_bytes
    spare_bytes = gpu.device.total_bytes - gpu.device.context_bytes - result.get("peak_reserved_bytes", 0)
    held = f"the job also held {format_bytes(managed_bytes)} of managed memory, as paged optimizers do"
    if managed_bytes <= spare_bytes:
        hooks.note(f"{held}. It is outside the allocator and its peaks, and the card has room for it too")
    else:
        hooks.doubt(
            "managed_memory",
            f"{held}, and the card has room for {format_bytes(max(spare_bytes, 0))} of it. Linux's driver pages the "
            "rest to host RAM, which slows every step; Windows and WSL do not",
        )
