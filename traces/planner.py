"""Plans an offset for every allocation of a trace. omnimalloc does the packing, on problems that are made small first.

Stretches of time with nothing live between them are independent, and equal ones are solved once. Within a stretch,
long-lived blocks are set aside at the bottom, which breaks it up further; or lists and runs of temporaries are folded
into single blocks. The first way that fits the least possible size is taken.
"""

from __future__ import annotations

import time
from collections.abc import Iterator

import numpy as np
import omnimalloc
from omnimalloc.allocators import SupermallocAllocator

from ..allocators.plan import ALIGNMENT, REQUEST, Plan
from ..devices.device import PAGE_BYTES
from .blocks import Blocks, lists, long_lived, temporaries
from .format import Kind, Trace
from .periodic import periodic_offsets

_SMALL = 48  # blocks that go to the solver as they are
_TEMPORARY_LIVES = (64, 24, 10, 4)  # in blocks
_MOST_PACKED = 50_000  # beyond this, the greedy solver gets a whole stretch only if there is no other way
_MOST_SEARCHED = 20_000  # blocks that branch and bound can take in seconds
_SEARCH_SECONDS, _ALL_SEARCH_SECONDS = 6.0, 24.0


def _solve(blocks: Blocks, solver: str | SupermallocAllocator, pinned: np.ndarray | None = None) -> np.ndarray:
    """`pinned` has the offsets that are already decided, and -1 elsewhere."""
    offsets = [None] * len(blocks) if pinned is None else [None if at < 0 else at for at in pinned.tolist()]
    columns = enumerate(zip(blocks.sizes.tolist(), blocks.ends.tolist(), offsets, strict=True))
    problem = [omnimalloc.Allocation(id=i, size=size, start=i, end=end, offset=at) for i, (size, end, at) in columns]
    placed = {each.id: each.offset for each in omnimalloc.allocate(problem, solver)}
    return np.array([placed[index] for index in range(len(blocks))], np.int64)


class _Planner:
    """Greedy packing alone, unless it is given time to search."""

    def __init__(self, search_seconds: float) -> None:
        self._solved: dict[tuple[bytes, bytes, int], np.ndarray] = {}
        self._deadline = time.monotonic() + search_seconds

    def place(self, blocks: Blocks, room: int) -> np.ndarray:
        """Offsets, within `room` if it can be done."""
        offsets = np.zeros(len(blocks), np.int64)
        for span, stretch in blocks.stretches():
            if len(stretch) > 1:
                if (key := (stretch.sizes.tobytes(), stretch.ends.tobytes(), room)) not in self._solved:
                    self._solved[key] = self._best(stretch, room)
                offsets[span] = self._solved[key]
        return offsets

    def _best(self, blocks: Blocks, room: int) -> np.ndarray:
        best = blocks.stacked()
        attempts = self._attempts(blocks, room)
        while blocks.height(best) > room and (offsets := next(attempts, None)) is not None:
            best = min(best, offsets, key=blocks.height)
        return best

    def _attempts(self, blocks: Blocks, room: int) -> Iterator[np.ndarray]:
        reduced = False
        if len(blocks) > _SMALL:
            if (aside := long_lived(blocks, room)).any():
                reduced = True
                yield self._set_aside(blocks, aside, room)
            if not (reduced and len(blocks) > _MOST_PACKED) and (folded := self._fold(blocks, room)) is not None:
                reduced = True
                yield folded
        if len(blocks) <= _MOST_PACKED or not reduced:
            yield _solve(blocks, "omni")
        if len(blocks) > _MOST_SEARCHED:
            return
        if self._seconds() > 0 and (repeating := periodic_offsets(blocks, room, self._seconds())) is not None:
            yield _solve(blocks, "omni", repeating)
            yield _solve(blocks, "simulated_annealing", repeating)
        if self._seconds() > 0:
            yield _solve(blocks, SupermallocAllocator(timeout=max(self._seconds(), 0.01)))

    def _seconds(self) -> float:
        return min(self._deadline - time.monotonic(), _SEARCH_SECONDS)

    def _set_aside(self, blocks: Blocks, aside: np.ndarray, room: int) -> np.ndarray:
        offsets, floor = np.zeros(len(blocks), np.int64), int(blocks.sizes[aside].sum())
        offsets[aside] = blocks.only(aside).stacked()
        offsets[~aside] = floor + self.place(blocks.only(~aside), room - floor)
        return offsets

    def _fold(self, blocks: Blocks, room: int) -> np.ndarray | None:
        leaders, in_list = lists(blocks, room)
        listed, list_of = blocks.merged(leaders, in_list)
        folds = []
        for longest_life in _TEMPORARY_LIVES:  # the longer, the more is folded, and the likelier that it costs memory
            leaders, in_scratch = np.arange(len(listed)), np.zeros(len(listed), np.int64)
            for group in temporaries(listed, longest_life):
                if len(group) == len(blocks):
                    return None
                scratch = Blocks(listed.sizes[group], np.searchsorted(group, listed.ends[group]))
                leaders[group], in_scratch[group] = group[0], self.place(scratch, scratch.peak())
            folded, scratch_of = listed.merged(leaders, in_scratch)
            if 2 * len(folded) > len(blocks):
                break
            folds.append((folded, scratch_of, in_scratch))
            if folded.peak() <= room:
                break
        if not folds:
            return None
        folded, scratch_of, in_scratch = min(folds, key=lambda fold: fold[0].peak())
        return (self.place(folded, room)[scratch_of] + in_scratch)[list_of] + in_list


def make_plan(trace: Trace) -> Plan:
    starts = trace.where(Kind.ALLOC)
    requests = np.zeros(len(starts), REQUEST)
    requests["bytes"], requests["start"], requests["end"] = trace.events["bytes"][starts], starts, trace.ends[starts]
    sizes = -(-requests["bytes"].astype(np.int64) // ALIGNMENT) * ALIGNMENT
    blocks = Blocks(sizes, np.searchsorted(starts, requests["end"]))
    room = -(-blocks.peak() // PAGE_BYTES) * PAGE_BYTES  # nothing smaller can be reserved
    offsets = _Planner(0).place(blocks, room)
    if blocks.height(offsets) > room + PAGE_BYTES:
        offsets = min(offsets, _Planner(_ALL_SEARCH_SECONDS).place(blocks, room + PAGE_BYTES), key=blocks.height)
    requests["offset"] = offsets
    return Plan(requests)
