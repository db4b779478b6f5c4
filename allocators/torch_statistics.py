"""Keeps `torch.cuda.max_memory_allocated()` and its kin working for a program that runs under our allocators.

Under a pluggable allocator PyTorch's own versions raise. Under any, a program that resets its peak or sets its own
memory fraction must not lose our peak or lift our cap.
"""

from __future__ import annotations

import ctypes
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, Protocol

from ..devices.device import Room
from ..devices.patching import patch
from .core import address_of, core
from .figures import Stats

_POOLED = ("allocation", "segment", "active", "inactive_split")
_POOLED_BYTES = ("allocated_bytes", "reserved_bytes", "active_bytes", "inactive_split_bytes", "requested_bytes")
_COUNTERS = ("num_alloc_retries", "num_ooms", "num_sync_all_streams", "num_device_alloc", "num_device_free")


class Measured(Protocol):
    """What this module needs of an allocator."""

    name: ClassVar[str]
    torch_keeps_books: ClassVar[bool]
    room: Room

    def card(self) -> int: ...
    def stats(self) -> Stats: ...
    def recent_stats(self) -> Stats: ...
    def reset_recent_peak(self) -> None: ...


def _figure(current: int = 0, peak: int = 0, allocated: int = 0) -> dict[str, int]:
    return {"current": current, "peak": peak, "allocated": allocated, "freed": 0}


def _as_torch_has_them(allocator: Measured) -> dict[str, Any]:
    """What has no meaning outside the caching allocator is 0."""
    stats = allocator.recent_stats()
    live = _figure(stats.live_bytes, stats.peak_live_bytes)
    known = dict.fromkeys(("allocated_bytes", "active_bytes", "requested_bytes"), live) | {
        "reserved_bytes": _figure(stats.reserved_bytes, stats.peak_reserved_bytes),
        "allocation": _figure(allocated=stats.allocations or 0),
    }
    pools = {"small_pool": _figure(), "large_pool": _figure()}
    return {
        **{name: {"all": known.get(name, _figure()), **pools} for name in _POOLED + _POOLED_BYTES},
        **dict.fromkeys(_COUNTERS, 0),
        **dict.fromkeys(("oversize_allocations", "oversize_segments"), _figure()),
        "max_split_size": -1,
    }


def _answer_oom_observers(allocator: Measured) -> None:
    observers: list[Callable[[int, int, int, int], None]] = []

    @ctypes.CFUNCTYPE(None, ctypes.c_size_t)
    def tell(requested_bytes: int) -> None:
        free_bytes = allocator.room.cap_bytes - allocator.stats().live_bytes
        for observer in observers:
            observer(allocator.card(), requested_bytes, allocator.room.cap_bytes, free_bytes)

    def attach(observer: Callable[[int, int, int, int], None]) -> None:
        observers.append(observer)
        core().wrapper_observe_ooms(address_of(tell))

    patch("torch._C:_cuda_attach_out_of_memory_observer", attach)


def answer_torch_statistics(allocator: Measured) -> None:
    import torch

    def replace(function: Any, *names: str) -> None:
        for name in names:
            patch(f"torch._C:{name}", function)

    replace(lambda *_: allocator.reset_recent_peak(), "_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats")
    ignored = "set_per_process_memory_fraction is ignored: alloclab's budget is the cap"
    replace(lambda *_: warnings.warn(ignored, stacklevel=3), "_cuda_setMemoryFraction")
    if not allocator.torch_keeps_books:
        replace(lambda *_: _as_torch_has_them(allocator), "_cuda_memoryStats", "_accelerator_getDeviceStats")
        replace(lambda *_: None, "_cuda_resetAccumulatedMemoryStats", "_accelerator_resetAccumulatedStats")
        replace(lambda *_: True, "_accelerator_isAllocatorInitialized")
        replace(torch.cuda.empty_cache, "_accelerator_emptyCache")  # it would go to PyTorch's own allocator
        _answer_oom_observers(allocator)
        # cuDNN's autotuner asks the allocator for its largest block, which raises under a pluggable one.
        torch.backends.cudnn.benchmark = False
        untuned = f"cudnn.benchmark stays off: PyTorch does not support it under {allocator.name}"

        def refuse_tuning(_module: object, wanted: bool) -> None:
            if wanted:
                warnings.warn(untuned, stacklevel=2)

        patch("torch.backends.cudnn:m.CudnnModule.benchmark", property(lambda _: False, refuse_tuning))
