"""A set of address ranges."""

from __future__ import annotations

import bisect
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ..devices.device import PAGE_BYTES
from ..devices.units import GIB
from .format import Kind, Trace

ROUNDING_BYTES = 512  # PyTorch rounds a block's size up to a multiple of this


class Ranges:
    """Disjoint (start, stop, stream). With `merge`, neighbours on one stream become one, as expandable segments do."""

    def __init__(self, merge: bool) -> None:
        self._merge = merge
        self._ranges: list[tuple[int, int, Hashable]] = []

    def __iter__(self) -> Iterator[tuple[int, int, Hashable]]:
        """Address, bytes and stream."""
        return ((start, stop - start, stream) for start, stop, stream in self._ranges)

    def remove(self, start: int, size: int) -> int:
        """Returns the index at which the gap lies."""
        stop = start + size
        first = bisect.bisect_right(self._ranges, start, key=lambda each: each[1])
        last = bisect.bisect_left(self._ranges, stop, first, key=lambda each: each[0])
        cut = self._ranges[first:last]
        before = [(a, start, stream) for a, _, stream in cut[:1] if a < start]
        self._ranges[first:last] = before + [(stop, b, stream) for _, b, stream in cut[-1:] if b > stop]
        return first + len(before)

    def add(self, start: int, size: int, stream: Hashable) -> None:
        first = last = self.remove(start, size)
        stop = start + size
        if self._merge and first and self._ranges[first - 1][1:] == (start, stream):
            first -= 1
            start = self._ranges[first][0]
        if self._merge and last < len(self._ranges) and self._ranges[last][::2] == (stop, stream):
            stop = self._ranges[last][1]
            last += 1
        self._ranges[first:last] = [(start, stop, stream)]


def segments_before(trace: Trace, index: int) -> list[tuple[int, int, Hashable]]:
    """What the allocator held of the device just before this event. Empty for a pool."""
    events, held = trace.events[: index if trace.has_segments else 0], Ranges(merge=trace.allocator == "expandable")
    for address, size, _, stream, kind in events[np.isin(events["kind"], (Kind.RESERVE, Kind.RELEASE))].tolist():
        if kind == Kind.RESERVE:
            held.add(address, size, stream)
        else:
            held.remove(address, size)
    return list(held)


def blocks_in(blocks: np.ndarray, address: int, size: int) -> np.ndarray:
    """Of events sorted by address, those that start in this range."""
    first, last = np.searchsorted(blocks["address"], np.array([address, address + size], np.uint64))
    return blocks[first:last]


class Gap(NamedTuple):
    address: int
    bytes: int
    below: int | None  # the ALLOC event of the live block on that side. None at the end of a segment
    above: int | None


def gaps_in(segments: Iterable[tuple[int, int, Hashable]], trace: Trace, index: int) -> Iterator[Gap]:
    """What is free in these segments just before this event."""
    live = trace.live_indices(index)
    live = live[np.argsort(trace.events["address"][live])]
    blocks = trace.events[live]
    for address, size, _ in segments:
        first, last = np.searchsorted(blocks["address"], np.array([address, address + size], np.uint64))
        starts = (blocks["address"][first:last] - np.uint64(address)).astype(np.int64)
        lengths = -(-blocks["bytes"][first:last].astype(np.int64) // ROUNDING_BYTES) * ROUNDING_BYTES
        ends = np.append(0, starts + lengths)
        sizes, sides = np.append(starts, size) - ends, [None, *live[first:last].tolist(), None]
        for place in np.flatnonzero(sizes > 0).tolist():
            yield Gap(address + int(ends[place]), int(sizes[place]), sides[place], sides[place + 1])


def extents(trace: Trace) -> list[tuple[int, int, Hashable]]:
    """The stretches of addresses that were ever reserved; for a pool, which records no segments, ever used."""
    kinds, gap = ((Kind.RESERVE,), 0) if trace.has_segments else ((Kind.ALLOC, Kind.RESERVE), GIB)
    events = trace.events[np.isin(trace.events["kind"], kinds)]
    if not len(events):
        return []
    order = np.argsort(events["address"])
    starts = events["address"][order]
    reach = np.maximum.accumulate(starts + events["bytes"][order])
    cuts = np.flatnonzero(starts[1:] > reach[:-1] + np.uint64(gap)) + 1
    spans = zip(starts[np.append(0, cuts)].tolist(), reach[np.append(cuts, len(starts)) - 1].tolist(), strict=True)
    return [(start, -(-(stop - start) // PAGE_BYTES) * PAGE_BYTES, 0) for start, stop in spans]
