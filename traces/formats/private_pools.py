"""PyTorch's private pools, of CUDA graphs and of MemPool, in a trace.

A pool's blocks are on streams of their own, and its RESERVE events have the site `[POOL_FRAME]`. While a pool is in
use PyTorch neither lends nor frees its segments, however full the card is.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...devices.device import PAGE_BYTES
from ...devices.units import MIB
from ..events import POOL_FRAME
from ..format import EVENT, Kind, Trace

_Event = tuple[int, int, int, int, int]  # a row of EVENT


def private_streams(trace: Trace) -> np.ndarray:
    if [POOL_FRAME] not in trace.sites:
        return np.empty(0, np.uint16)
    reserves = trace.events[trace.where(Kind.RESERVE)]
    return np.unique(reserves["stream"][reserves["site"] == trace.sites.index([POOL_FRAME])])


def with_pools_held(trace: Trace, *, whole: bool = False) -> Trace:
    """The trace with each segment of a private pool as live blocks, in place of the tensors inside it.

    With `whole` it is one block, as PyTorch asks it of our backends in a job.
    """
    if not len(streams := private_streams(trace)):
        return trace
    events, kinds = trace.events, trace.events["kind"]
    private = np.isin(events["stream"], streams)
    inside = private & np.isin(kinds, (Kind.ALLOC, Kind.FREE))
    # A segment was taken for the request that follows it, and so gets that request's source line.
    requests = np.flatnonzero(private & (kinds == Kind.ALLOC))
    held: list[_Event] = []
    added: list[_Event] = []
    positions: list[int] = []
    for index in np.flatnonzero(private & np.isin(kinds, (Kind.RESERVE, Kind.RELEASE))).tolist():
        address, size, _, stream, kind = events[index].tolist()
        if kind == Kind.RESERVE:
            following = requests[np.searchsorted(requests, index) :][:1]
            site = int(events["site"][following].max(initial=0))
            blocks: list[tuple[int, int]] = [(address, size)] if whole else _blocks_filling(address, size)
            new = [(*block, site, stream, Kind.ALLOC) for block in blocks]
            held += new
        else:
            freed = [block for block in held if block[0] < address + size and address < block[0] + block[1]]
            held = [block for block in held if block not in freed]
            new = [(at, length, 0, stream, Kind.FREE) for at, length, *_ in freed]
            new += [(0, 0, 0, 0, Kind.EMPTY_CACHE)] if _was_asked_to_empty(kinds, index) else []
        added += new
        positions += [index + 1] * len(new)

    def moved(index: int) -> int:
        return index + int(np.searchsorted(positions, index, side="right")) - int(inside[:index].sum())

    kept = np.insert(~inside, positions, True)
    return replace(
        trace,
        events=np.insert(events, positions, np.array(added, EVENT))[kept],
        phases=[(moved(start), name) for start, name in trace.phases],
        start_events=moved(trace.start_events),
    )


def _blocks_filling(address: int, size: int) -> list[tuple[int, int]]:
    """Requests for which PyTorch takes exactly this segment. One of 2 MiB is only ever taken for small blocks."""
    return [(address, MIB), (address + MIB, MIB)] if size == PAGE_BYTES else [(address, size)]


def _was_asked_to_empty(kinds: np.ndarray, release: int) -> bool:
    """Otherwise a MemPool is giving back its own segments, and the rest of the cache stays."""
    while release and kinds[release] == Kind.RELEASE:
        release -= 1
    return kinds[release] == Kind.EMPTY_CACHE
