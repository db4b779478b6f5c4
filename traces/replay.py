"""Replays a trace through an allocator, in native code, and searches for the least budget that works."""

from __future__ import annotations

import ctypes
import itertools
import time
from collections.abc import Callable
from ctypes import c_void_p
from dataclasses import dataclass, replace

import numpy as np

from ..allocators import Allocator, AllocatorError, Oom, Stats
from ..allocators.core import address_of
from ..devices import Device
from ..devices.device import MOST_VIRTUAL_BYTES, PAGE_BYTES, whole_pages
from ..devices.virtual import VirtualGPU
from .format import Kind, Trace, native
from .layout import restore_layout

_SLICES = 128  # progress reports


class _Target(ctypes.Structure):
    _fields_ = tuple(
        (name, c_void_p) for name in ("allocate", "deallocate", "streams", "empty_cache", "expect_segment")
    )


@dataclass(frozen=True)
class Outcome:
    failed_at: int | None  # the index of the request that did not fit
    stats: Stats
    oom: Oom | None
    seconds: float  # of the host, in the replay itself


def demand_of(trace: Trace) -> Trace:
    """What the program asked for. If it ended in an OOM, that request is the last event; earlier OOMs, which it
    survived, got no memory and are passed over."""
    if (last := trace.final_oom) is None:
        return trace
    events = trace.events[: last + 1].copy()
    events["kind"][last], events["address"][last] = Kind.ALLOC, 1 << 63
    return replace(trace, events=events)


class Replayer:
    """One to a process, made before torch is imported. It runs on a virtual card exactly as large as the cap."""

    def __init__(self, allocator: Allocator, device: Device) -> None:
        self.allocator, self._device = allocator, device.unlimited()
        self._gpu = VirtualGPU(self._device)
        self.functions = allocator.start_alone(self._device)
        self._empty_cache = ctypes.CFUNCTYPE(None)(allocator.empty_cache)
        self._streams = np.arange(1 << 16, dtype=np.uint64) << np.uint64(32)

    def open(self, cap_bytes: int) -> None:
        self._gpu.configure(self._device)
        self.allocator.reopen(0)  # so that the card is empty when it is resized
        self._gpu.configure(replace(self._device, total_bytes=cap_bytes))
        self.allocator.reopen(cap_bytes)

    def run(
        self,
        demand: Trace,
        cap_bytes: int,
        *,
        as_recorded: bool = False,
        addresses: np.ndarray | None = None,
        progress: Callable[[float], None] | None = None,
    ) -> Outcome:
        """`as_recorded` is for the allocator that the trace was recorded under: it starts from the recorded layout,
        and its segments take their recorded addresses. Otherwise the starting blocks go on an empty device."""
        _ = demand.ends  # native code trusts the events to pair
        self.open(cap_bytes)
        target = _Target(
            *map(address_of, (self.functions.allocate, self.functions.deallocate)),
            self._streams.ctypes.data,
            address_of(self._empty_cache) if self.allocator.needs_torch else None,
            address_of(self._gpu.library.vgpu_expect_segment) if as_recorded else None,
        )
        replay = native().replay_open(ctypes.byref(target))
        try:
            start = time.perf_counter()
            failed_at = self._run_all(replay, demand, as_recorded, addresses, progress)
            seconds, oom = time.perf_counter() - start, None if failed_at is None else self.allocator.last_oom()
            return Outcome(failed_at, self.allocator.stats(), oom, seconds)
        finally:
            native().replay_close(replay)

    def _run_all(
        self,
        replay: int,
        demand: Trace,
        as_recorded: bool,
        addresses: np.ndarray | None,
        progress: Callable[[float], None] | None,
    ) -> int | None:
        first = 0
        if as_recorded and (first := demand.start_events):
            layout = restore_layout(demand)
            placed = np.zeros(len(layout), np.uint64)
            if native().replay_run(replay, layout.ctypes.data, len(layout), placed.ctypes.data) < len(layout):
                raise AllocatorError("the recorded starting layout does not fit the budget: set workload.start=empty")
            if addresses is not None:
                blocks = layout["kind"] == Kind.ALLOC
                moved = dict(zip(layout["address"][blocks].tolist(), placed[blocks].tolist(), strict=True))
                addresses[:first] = [moved.get(address, 0) for address in demand.events["address"][:first].tolist()]
        cuts = np.unique(np.linspace(first, len(demand), _SLICES + 1 if progress else 2).astype(int)).tolist()
        for start, stop in itertools.pairwise(cuts):
            out = None if addresses is None else addresses[start:].ctypes.data
            done = start + native().replay_run(replay, demand.events[start:].ctypes.data, stop - start, out)
            if progress:
                progress(done / len(demand))
            if done < stop:
                return done
        return None

    def min_budget(self, demand: Trace) -> int | None:
        """A whole number of pages in which the trace completes, and in one page fewer does not.

        Fitting is not monotone, so a still smaller budget may happen to work, and a larger one to fail.
        None if no virtual card is large enough.
        """

        def fits(cap_bytes: int) -> bool:
            return self.run(demand, cap_bytes).failed_at is None

        if not demand.peak_live_bytes:
            return 0
        fails, step = whole_pages(demand.peak_live_bytes - 1), PAGE_BYTES
        while (works := min(fails + step, MOST_VIRTUAL_BYTES)) > fails and not fits(works):
            fails, step = works, step * 4
        if works <= fails:
            return None
        while works - fails > PAGE_BYTES:
            middle = whole_pages((fails + works) // 2)
            fails, works = (fails, middle) if fits(middle) else (middle, works)
        return works
