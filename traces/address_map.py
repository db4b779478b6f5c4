"""A trace as a picture's pixels: how much of each band of addresses is live, and reserved, at each time."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

import numpy as np

from .format import Kind, Trace
from .ranges import extents

_FLOOR_LIFETIME = 0.8  # of the trace's events


@dataclass(frozen=True)
class AddressMap:
    moments: np.ndarray  # [columns]: the event that each shows, the one with the most live in its share of the trace
    live: np.ndarray  # [rows, columns], from 0 to 1
    reserved: np.ndarray
    span_bytes: int  # of all rows; addresses that were never reserved, or are folded, are left out
    live_by_kind: dict[int, np.ndarray] = field(default_factory=dict)  # they add up to `live`


def floor_of(trace: Trace) -> np.ndarray:
    """The indices of the blocks that are live at the peak and nearly all the time, such as a model's weights."""
    made, peak = trace.where(Kind.ALLOC), trace.live_bytes().argmax()
    ends = trace.ends[made]
    return made[(made <= peak) & (ends > peak) & (ends - made >= _FLOOR_LIFETIME * len(trace))]


def live_at(trace: Trace, blocks: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """The bytes of these blocks that are live just after each of the moments."""
    sizes, count = trace.events["bytes"][blocks].astype(float), len(moments) + 1
    made, freed = (np.bincount(np.searchsorted(moments, when), sizes, count) for when in (blocks, trace.ends[blocks]))
    return np.cumsum(made - freed)[:-1]


class _Axis:
    """Addresses laid end to end, without those that were never used and without those of the folded blocks."""

    def __init__(self, trace: Trace, folded: np.ndarray) -> None:
        self._starts, sizes = (np.array(column, np.uint64) for column in list(zip(*extents(trace), strict=True))[:2])
        self._below = np.cumsum(sizes) - sizes
        blocks = np.sort(trace.events[folded], order="address")
        lows, lengths = self._unfolded(blocks["address"]), blocks["bytes"].astype(float)
        # The folded bytes below a place rise along each folded block, and stay level between two of them.
        self._corners = np.append(0, np.column_stack([lows, lows + lengths]))
        self._folded_below = np.append(0, np.column_stack([np.cumsum(lengths) - lengths, np.cumsum(lengths)]))
        self.span_bytes = max(int(sizes.sum()) - int(lengths.sum()), 1)

    def _unfolded(self, addresses: np.ndarray) -> np.ndarray:
        extent = np.maximum(np.searchsorted(self._starts, addresses, "right") - 1, 0)
        return (addresses - self._starts[extent] + self._below[extent]).astype(float)

    def edges(self, events: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each event's range begins and ends, from 0 to 1."""
        low = self._unfolded(events["address"])
        low, high = (at - np.interp(at, self._corners, self._folded_below) for at in (low, low + events["bytes"]))
        return low / self.span_bytes, high / self.span_bytes


def address_map(
    trace: Trace,
    columns: int = 500,
    rows: int = 240,
    *,
    kinds: np.ndarray | None = None,
    folded: np.ndarray | None = None,
    window: tuple[int, int] | None = None,
) -> AddressMap:
    """The trace must have an allocation.

    `kinds` has a number for each event. The blocks that `folded` indexes take no room, and must not overlap.
    `window` is the first event to show and the one after the last.
    """
    first, last = window or (0, len(trace))
    live, cuts = trace.live_bytes(), np.unique(np.linspace(first, last, columns + 1).astype(int))
    moments = np.array([start + live[start:stop].argmax() for start, stop in itertools.pairwise(cuts)])
    axis = _Axis(trace, np.array([], int) if folded is None else folded)

    def cover(ups: np.ndarray, downs: np.ndarray) -> np.ndarray:
        """Each event adds or removes a step at its two edges; sums over time and address give the area covered."""
        index, sign = np.append(ups, downs), np.repeat([1.0, -1.0], [len(ups), len(downs)])
        column, steps = np.searchsorted(moments, index), np.zeros((len(moments) + 1) * (rows + 2))
        for edge, direction in zip(axis.edges(trace.events[index]), (sign, -sign), strict=True):
            part, row = np.modf(np.clip(edge * rows, 0, rows))
            cell = column * (rows + 2) + row.astype(int)
            steps += np.bincount(cell, direction * (1 - part), len(steps))
            steps += np.bincount(cell + 1, direction * part, len(steps))
        return steps.reshape(-1, rows + 2).cumsum(0).cumsum(1)[:-1, :rows].T.clip(0, 1)

    made, by_kind = trace.where(Kind.ALLOC), {}
    kinds_made = np.zeros(len(made), int) if kinds is None else kinds[made]
    for kind in np.unique(kinds_made).tolist():
        ends = trace.ends[blocks := made[kinds_made == kind]]
        by_kind[kind] = cover(blocks, ends[ends < len(trace)])
    in_use, reserves = np.sum(list(by_kind.values()), axis=0).clip(0, 1), trace.where(Kind.RESERVE)
    held = cover(reserves, trace.where(Kind.RELEASE)) if trace.has_segments else np.ones_like(in_use)
    return AddressMap(moments, in_use, held, axis.span_bytes, by_kind)
