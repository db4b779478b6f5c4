"""For our runtime, after an OOM: the least change of settings that fits and leaves the results as they are."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...runtime import Architecture
from ...runtime.sizing import Sizing


def leaner_sizing(ran: Sizing, room_bytes: int) -> tuple[Sizing, list[str]] | None:
    """With the keys that lead to it. `concat` is left alone: it exists to fail."""
    fitting = (each for each in _candidates(ran, room_bytes) if each.device_bytes <= room_bytes)
    if ran.settings.schedule == "concat" or (sizing := next(fitting, ran)) == ran:
        return None
    return sizing, list(_changed_keys(ran, sizing, room_bytes))


def _candidates(ran: Sizing, room_bytes: int) -> Iterator[Sizing]:
    """Fastest first. Offloaded weights cross the link for every token, so they come last."""
    same = replace(ran.settings, borrow_kv=False)
    if same.schedule == "gpu_only":
        same = replace(same, schedule="layerwise" if isinstance(ran.architecture, Architecture) else "streaming")
    smaller = replace(same, chunk=min(same.chunk, 1024))
    streaming = replace(smaller, schedule="streaming")
    leanest = replace(streaming, chunk=min(streaming.chunk, 256), num_kv_buffers=1)
    for offload in (ran.num_gpu_layers is not None, True):
        for settings in (same, smaller, streaming, leanest):
            yield replace(ran, settings=settings).placed(room_bytes, offload_weights=offload)


def _changed_keys(ran: Sizing, leaner: Sizing, room_bytes: int) -> Iterator[str]:
    before = ran.settings
    if leaner.settings.schedule != before.schedule:
        yield f"runtime={leaner.settings.schedule}"
    for key in ("chunk", "num_kv_buffers"):
        if (value := getattr(leaner.settings, key)) != getattr(before, key):
            yield f"{key}={value}"
    offloaded = ran.num_gpu_layers is not None
    if leaner.num_gpu_layers is not None and not offloaded:
        yield "runtime.offload_weights=true"

    # A count that differs from the automatic one was given. Under gpu_only, one that was given does not show.
    automatic = ran.placed(room_bytes, offload_weights=offloaded)
    if automatic.settings != before or before.schedule == "gpu_only":
        yield "num_gpu_blocks=auto"
    for key in ("num_gpu_layers", "num_gpu_experts"):
        if getattr(automatic, key) != getattr(ran, key):
            yield f"runtime.{key}=auto"
