"""A trace as a picture's pixels: how much of each band of addresses is live, and reserved, at each time."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from .format import Kind, Trace
from .ranges import extents


@dataclass(frozen=True)
class AddressMap:
    moments: np.ndarray  # [columns]: the event that each shows, the one with the most live in its share of the trace
    live: np.ndarray  # [rows, columns], from 0 to 1
    reserved: np.ndarray
    span_bytes: int  # of all rows; addresses that were never reserved are left out


def address_map(trace: Trace, columns: int = 500, rows: int = 240) -> AddressMap:
    """The trace must have an allocation."""
    live, edges = trace.live_bytes(), np.unique(np.linspace(0, len(trace), columns + 1).astype(int))
    moments = np.array([start + live[start:stop].argmax() for start, stop in itertools.pairwise(edges)])
    starts, sizes = (np.array(column, np.uint64) for column in list(zip(*extents(trace), strict=True))[:2])
    below, span = np.cumsum(sizes) - sizes, int(sizes.sum())

    def cover(up: Kind, down: Kind) -> np.ndarray:
        """Each event adds or removes a step at its two edges; sums over time and address give the area covered."""
        index = np.flatnonzero(np.isin(trace.events["kind"], (up, down)))
        events, column = trace.events[index], np.searchsorted(moments, index)
        extent = np.maximum(np.searchsorted(starts, events["address"], "right") - 1, 0)
        low = (events["address"] - starts[extent] + below[extent]).astype(float) * rows / span
        sign, steps = np.where(events["kind"] == up, 1.0, -1.0), np.zeros((len(moments) + 1) * (rows + 2))
        for edge, direction in ((low, sign), (low + events["bytes"] * (rows / span), -sign)):
            part, row = np.modf(np.clip(edge, 0, rows))
            cell = column * (rows + 2) + row.astype(int)
            steps += np.bincount(cell, direction * (1 - part), len(steps)) + np.bincount(
                cell + 1, direction * part, len(steps)
            )
        return steps.reshape(-1, rows + 2).cumsum(0).cumsum(1)[:-1, :rows].T.clip(0, 1)

    in_use = cover(Kind.ALLOC, Kind.FREE)
    held = cover(Kind.RESERVE, Kind.RELEASE) if len(trace.where(Kind.RESERVE)) else np.ones_like(in_use)
    return AddressMap(moments, in_use, held, span)
