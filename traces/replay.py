"""Replays a trace through an allocator, in native code, and searches for the least cap that works."""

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
from .formats.private_pools import with_pools_held
from .layout import restore_layout

_SLICES = 128  # progress reports


class _Target(ctypes.Structure):
    _fields_ = tuple(
        (name, c_void_p) for name in ("allocate", "deallocate", "streams", "empty_cache", "expect_segment", "ties")
    )


@dataclass(frozen=True)
class Outcome:
    failed_at: int | None  # the index of the request that did not fit
    stats: Stats
    oom: Oom | None
    addresses: np.ndarray  # that each event's block had in this replay
    seconds: float  # of CPU time, in the replay itself


def demand_of(trace: Trace) -> Trace:
    """What the program asked for. If it ended in an OOM, that request is the last event; earlier OOMs, which it
    survived, got no memory: a replay only empties the cache there, as the failed request did."""
    trace = with_pools_held(trace)
    if (last := trace.final_oom) is None:
        return trace
    events = trace.events[: last + 1].copy()
    events["kind"][last], events["address"][last] = Kind.ALLOC, 1 << 63
    return replace(trace, events=events)


def _run(target: _Target, trace: Trace, addresses: np.ndarray, first: int, last: int) -> int:
    arrays = trace.ends, trace.events, addresses  # `ends` checks that the events pair, which native code trusts
    ends, events, out = (array.ctypes.data for array in arrays)
    return native().replay_run(ctypes.byref(target), events, ends, out, first, last)


def _run_with_fallbacks(target: _Target, trace: Trace, addresses: np.ndarray, first: int, last: int) -> int:
    """Where a workspace does not fit, PyTorch takes another of cuDNN's engines. That one is replayed in its place."""
    while (done := _run(target, trace, addresses, first, last)) < last and done in trace.workspaces:
        if least_bytes := trace.workspaces[done]:
            pair = trace.events[done : done + 2].copy()
            pair["bytes"] = least_bytes
            if not _run(target, Trace(pair), np.zeros(3, np.uint64), 0, 2):
                break
        first = done + 2
    return max(done, first)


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
        progress: Callable[[float], None] | None = None,
        warm_up_events: int = 0,
    ) -> Outcome:
        """`as_recorded` is for the allocator that the trace was recorded under: it starts from the recorded layout,
        its segments take their recorded addresses, and ties between free blocks go the recorded way. Otherwise the
        starting blocks go on an empty device. The outcome's time leaves out the first `warm_up_events`."""
        self.open(cap_bytes)
        target = _Target(
            *map(address_of, (self.functions.allocate, self.functions.deallocate)),
            self._streams.ctypes.data,
            address_of(self._empty_cache) if self.allocator.gives_memory_back else None,
            address_of(self._gpu.library.vgpu_expect_segment) if as_recorded else None,
        )
        addresses, _ = np.full(len(demand) + 1, 0, np.uint64), demand.ends  # neither is part of the time
        done = 0
        if as_recorded:
            done = self._restore(target, demand, addresses, cap_bytes)
            native().replay_follow_ties(ctypes.byref(target), ctypes.c_size_t(done))
        done = _run_with_fallbacks(target, demand, addresses, done, max(done, warm_up_events))
        cuts = np.unique(np.linspace(done, len(demand), _SLICES + 1 if progress else 2).astype(int)).tolist()
        start = time.thread_time()
        for first, last in itertools.pairwise(cuts):
            done = _run_with_fallbacks(target, demand, addresses, max(first, done), last)
            if progress:
                progress(done / len(demand))
            if done < last:
                break
        seconds, failed = time.thread_time() - start, done < len(demand)
        oom = self.allocator.last_oom() if failed else None
        outcome = Outcome(done if failed else None, self.allocator.stats(), oom, addresses[:-1], seconds)
        left = np.flatnonzero((demand.events["kind"][:done] == Kind.ALLOC) & (demand.ends[:done] >= done))
        frees, pointers = demand.events[left], addresses[left]
        frees["kind"] = Kind.FREE
        native().replay_run(ctypes.byref(target), frees.ctypes.data, None, pointers.ctypes.data, 0, len(frees))
        return outcome

    def _restore(self, target: _Target, demand: Trace, addresses: np.ndarray, cap_bytes: int) -> int:
        """Does the work of the trace's starting events, and returns how many those are."""
        layout = Trace(restore_layout(demand))
        placed = np.zeros(len(layout) + 1, np.uint64)
        self._gpu.configure(self._device)  # the way to the layout can take more room than the layout does
        done = _run(target, layout, placed, 0, len(layout))
        self._gpu.configure(replace(self._device, total_bytes=cap_bytes))
        if done < len(layout) or self.allocator.stats().reserved_bytes > cap_bytes:
            raise AllocatorError("the recorded starting layout does not fit the budget: set workload.start=empty")
        self.allocator.reset_peak()
        made = layout.where(Kind.ALLOC)
        moved = dict(zip(layout.events["address"][made].tolist(), placed[made].tolist(), strict=True))
        blocks = np.flatnonzero(demand.events["kind"][: demand.start_events] == Kind.ALLOC)
        addresses[blocks] = addresses[demand.ends[blocks]] = np.array(
            [moved[address] for address in demand.events["address"][blocks].tolist()], np.uint64
        )
        return demand.start_events

    def min_budget(self, demand: Trace) -> int | None:
        """A whole number of pages in which the trace completes, and in one page fewer does not.

        Fitting is not monotone, so a still smaller cap may happen to work, and a larger one to fail.
        None if no virtual card is large enough.
        """

        def fits(cap_bytes: int) -> bool:
            return self.run(demand, cap_bytes).failed_at is None

        if not demand.least_peak_bytes:
            return 0
        fails, step = whole_pages(demand.least_peak_bytes - 1), PAGE_BYTES
        while (works := min(fails + step, MOST_VIRTUAL_BYTES)) > fails and not fits(works):
            fails, step = works, step * 4
        if works <= fails:
            return None
        while works - fails > PAGE_BYTES:
            middle = whole_pages((fails + works) // 2)
            fails, works = (fails, middle) if fits(middle) else (middle, works)
        return works
