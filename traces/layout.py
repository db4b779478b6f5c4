"""Requests that bring PyTorch's allocator to the layout it had when a mid-run recording began."""

from __future__ import annotations

import itertools

import numpy as np

from ..devices.device import PAGE_BYTES
from ..devices.units import MIB
from .format import EVENT, Kind, Trace
from .ranges import ROUNDING_BYTES, blocks_in

_SMALL = MIB  # the largest request of the small pool; a large block with no more than this left over is not split
_LARGE_PAGE = 20 * MIB
_WIDEST_GAP = 4  # times the peak reserved; mapped ranges that lie further apart are separate expandable segments

_Event = tuple[int, int, int, int, int]  # a row of EVENT
_Pool = tuple[int, bool]  # a stream, and whether it is that stream's pool of small blocks


def restore_layout(trace: Trace) -> np.ndarray:
    """Each segment is made, then carved from its start, holes included, so that no block can land elsewhere.
    The holes are freed last. What an expandable segment had unmapped is filled too, then freed and unmapped first."""
    start = trace.events[: trace.start_events]
    blocks = np.sort(start[start["kind"] == Kind.ALLOC], order="address")
    expandable, sizes = trace.allocator == "expandable", _block_sizes(trace)
    never_split = (trace.allocator_options.get("max_split_size_mb") or 1 << 40) * MIB
    names = itertools.count(1 << 62)  # addresses that no recording has
    events: list[_Event] = []
    holes, unmapped, trims, placed = [], [], [], set()
    mapped_to = _lowest_mapped_later(trace) if expandable else {}
    widest_gap = _WIDEST_GAP * int(trace.reserved_bytes().max(initial=0))

    def fill(size: int, stream: int, small: bool) -> list[_Event]:
        """Allocates this many bytes from one pool, and returns the frees."""
        frees = []
        while size > (0 if small else _SMALL):
            name, piece = next(names), min(size, _SMALL) if small else size
            events.append((name, piece, 0, stream, Kind.ALLOC))
            frees.append((name, piece, 0, stream, Kind.FREE))
            size -= piece
        return frees

    for address, total, _, stream, _ in start[start["kind"] == Kind.RESERVE].tolist():
        inside = blocks_in(blocks, address, total)[["address", "bytes"]].tolist()
        odd_size = total % _LARGE_PAGE if expandable else total == PAGE_BYTES
        small = all(size <= _SMALL for _, size in inside) if inside else bool(odd_size)
        if expandable:
            gap = address - mapped_to.get((stream, small), address)
            lead = inside[0][0] - address if inside and not small else 0
            if 0 < lead <= _SMALL:  # too small to be asked for, so it is the end of a hole that began in the gap
                gap = max(gap, _LARGE_PAGE) + lead
            if gap <= widest_gap:
                unmapped += fill(gap, stream, small)
            mapped_to[stream, small] = address + total
        events.append((address, total, 0, stream, Kind.RESERVE))
        if not small and not expandable:
            events.extend(fill(total, stream, small))
        at = address
        for (block, size), (following, _) in itertools.pairwise([(address, 0), *inside, (address + total, 0)]):
            if size:
                size = min(sizes[block], max(following - block, size))
                if not small and (following - block - size <= _SMALL or total >= never_split):
                    size = max(following - block, size)
                events.append((block, size, 0, stream, Kind.ALLOC))
                if expandable and size > sizes[block]:  # it splits off any remainder, so the block is cut back later
                    trims += [(block, size, 0, stream, Kind.FREE), (block, sizes[block], 0, stream, Kind.ALLOC)]
                placed.add(block)
                at = block + size
            holes += fill(following - at, stream, small)
    events += trims
    events += [event for event in blocks.tolist() if event[0] not in placed]  # outside every segment
    if unmapped:
        events += [*unmapped, (0, 0, 0, 0, Kind.EMPTY_CACHE)]
    return np.array(events + holes, EVENT)


def _block_sizes(trace: Trace) -> dict[int, int]:
    """The room that each starting block took, by address. A large one may have kept up to 1 MiB more than it asked
    for, which shows when a later block is placed right behind it."""
    made = trace.where(Kind.ALLOC)
    later = made[made >= trace.start_events]
    addresses, firsts = np.unique(trace.events["address"][later], return_index=True)
    sizes = {}
    for index in made[made < trace.start_events].tolist():
        address, asked = trace.events[["address", "bytes"]][index].tolist()
        sizes[address] = -(-asked // ROUNDING_BYTES) * ROUNDING_BYTES
        if asked > _SMALL and trace.allocator != "expandable":
            end = address + sizes[address]
            near = slice(*np.searchsorted(addresses, np.array([end, end + _SMALL + 1], np.uint64)))
            behind = addresses[near][later[firsts[near]] < trace.ends[index]]
            if len(behind):
                sizes[address] = int(behind[0]) - address
    return sizes


def _lowest_mapped_later(trace: Trace) -> dict[_Pool, int]:
    """The lowest address that each pool maps during the recording: its expandable segment begins no higher."""
    made, lowest = trace.where(Kind.ALLOC), {}
    maps = trace.where(Kind.RESERVE)
    maps = maps[(maps >= trace.start_events) & (maps < made.max(initial=0))]
    requests = trace.events["bytes"][made[np.searchsorted(made, maps)]]  # that each was mapped for
    for (address, stream), size in zip(
        trace.events[["address", "stream"]][maps].tolist(), requests.tolist(), strict=True
    ):
        pool = stream, size <= _SMALL
        lowest[pool] = min(address, lowest.get(pool, address))
    return lowest
