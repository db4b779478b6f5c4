"""Requests that bring PyTorch's allocator to the layout it had when a mid-run recording began."""

from __future__ import annotations

import itertools

import numpy as np

from ..devices.device import PAGE_BYTES
from ..devices.units import MIB
from .format import EVENT, Kind, Trace
from .ranges import blocks_in

_ROUNDING = 512
_SMALL = MIB  # the largest request of the small pool; a large block with no more than this left over is not split
_LARGE_PAGE = 20 * MIB


def restore_layout(trace: Trace) -> np.ndarray:
    """Each segment is made, then carved from its start, holes included, so that no block can land elsewhere.
    The holes are freed last."""
    start = trace.events[: trace.start_events]
    blocks = np.sort(start[start["kind"] == Kind.ALLOC], order="address")
    events: list[tuple[int, int, int, int, int]] = []
    holes, placed = [], set()
    never_split = (trace.allocator_options.get("max_split_size_mb") or 1 << 40) * MIB
    names = itertools.count(1 << 62)  # addresses that no recording has

    def hole(size: int, stream: int) -> tuple[int, int, int, int, int]:
        events.append((next(names), size, 0, stream, Kind.ALLOC))
        return *events[-1][:4], Kind.FREE

    for address, total, _, stream, _ in start[start["kind"] == Kind.RESERVE].tolist():
        inside = blocks_in(blocks, address, total)[["address", "bytes"]].tolist()
        odd_size = total % _LARGE_PAGE if trace.allocator == "expandable" else total == PAGE_BYTES
        small = all(size <= _SMALL for _, size in inside) if inside else bool(odd_size)
        events.append((address, total, 0, stream, Kind.RESERVE))
        if not small:
            events.append(hole(total, stream))
        at = address
        for (block, size), (following, _) in itertools.pairwise([(address, 0), *inside, (address + total, 0)]):
            if size:
                size = -(-size // _ROUNDING) * _ROUNDING
                if not small and (following - block - size <= _SMALL or total >= never_split):
                    size = max(following - block, size)
                events.append((block, size, 0, stream, Kind.ALLOC))
                placed.add(block)
                at = block + size
            while (gap := following - at) > (0 if small else _SMALL):
                holes.append(hole(piece := min(gap, _SMALL) if small else gap, stream))
                at += piece
    events += [event for event in blocks.tolist() if event[0] not in placed]  # outside every segment
    return np.array(events + holes, EVENT)
