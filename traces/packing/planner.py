"""Plans an offset for every allocation of a trace, so that blocks that are live together never overlap.

The aim is to stay within the *room*: the trace's peak live bytes, rounded up to a page. A trace is cut into
*stretches* wherever nothing is live, and equal stretches are packed once. For each, until a packing fits the room:

1. Long-lived blocks are set aside at the bottom, which lets the rest be cut into further stretches.
2. Lists of chunks and runs of temporaries are folded into single blocks, which leaves a smaller problem.
3. The blocks are packed greedily.

If the plan is still too high, all this is done again with one search after another as a fourth way.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ...allocators.plan import ALIGNMENT, REQUEST, Plan
from ...devices.device import PAGE_BYTES
from ..format import Kind, Trace
from . import parameters
from .allowance import Allowance
from .blocks import Blocks, lists, long_lived, temporaries
from .greedy import pack_greedily
from .searches import SEARCHES, Search


def make_plan(trace: Trace, searches: Sequence[Search] = SEARCHES) -> Plan:
    """A checked plan for the trace's allocations. The same trace gets the same plan on every machine."""
    starts = trace.where(Kind.ALLOC)
    requests = np.zeros(len(starts), REQUEST)
    requests["bytes"], requests["start"], requests["end"] = trace.events["bytes"][starts], starts, trace.ends[starts]
    sizes = requests["bytes"].astype(np.int64)
    sizes += -sizes % ALIGNMENT
    if len(requests):
        requests["offset"] = _pack(Blocks(sizes, np.searchsorted(starts, requests["end"])), searches)
    return Plan(requests)


def _pack(blocks: Blocks, searches: Sequence[Search]) -> np.ndarray:
    peak = blocks.peak()
    room = peak + -peak % PAGE_BYTES  # memory is reserved in pages, so a lower plan would save nothing
    known: dict[tuple[bytes, bytes], _Progress] = {}
    greedy = Allowance(max(parameters.LEAST_GREEDY_STEPS, len(blocks) * parameters.GREEDY_STEPS_A_BLOCK))
    offsets = _Pass(known, greedy, search=None).place(blocks, room)

    if room + PAGE_BYTES <= peak * (1 + parameters.CLOSE_ENOUGH):
        room += PAGE_BYTES
    carried_over = min(greedy.left, parameters.LEAST_GREEDY_STEPS)  # negative if greedy packing overdrew
    searching = Allowance(parameters.SEARCH_STEPS + carried_over)
    for search in searches:
        if blocks.height(offsets) <= room or searching.is_spent:
            break
        offsets = min(offsets, _Pass(known, searching, search).place(blocks, room), key=blocks.height)
    return offsets


@dataclass
class _Progress:
    """What has been found out about one stretch, wherever in the trace it occurs."""

    best: np.ndarray  # the lowest offsets so far
    is_packed: bool = False  # in some better way than one block on top of another
    was_packed_greedily: bool = False
    tried: set[tuple[int, Search | None]] = field(default_factory=set)  # each room with each search


@dataclass
class _Fold:
    """A smaller problem, in which block i of the original lies at offset `inner[i]` within block `holders[i]`."""

    blocks: Blocks
    holders: np.ndarray
    inner: np.ndarray


class _Pass:
    """Goes over a trace once, with one search or none, and lowers the stretches that are too high."""

    def __init__(
        self, known: dict[tuple[bytes, bytes], _Progress], allowance: Allowance, search: Search | None
    ) -> None:
        self._known, self._allowance, self._search = known, allowance, search

    def place(self, blocks: Blocks, room: int) -> np.ndarray:
        """Offsets for any blocks: within the room if that is found, and otherwise the lowest that are."""
        self._allowance.spend(parameters.STEPS_A_CALL)
        bounds = blocks.stretch_bounds()
        firsts, stacked = bounds[:-1], blocks.stacked()
        offsets = stacked - np.repeat(stacked[firsts], np.diff(bounds))  # each stretch stacked by itself

        # The fullest go first, since they decide the plan's size and the steps may run out.
        too_high = np.flatnonzero(np.add.reduceat(blocks.sizes, firsts) > room)
        peaks = np.maximum.reduceat(blocks.load(), firsts)[too_high]
        left_over = np.zeros(len(blocks), bool)
        for index in too_high[np.argsort(-peaks, kind="stable")].tolist():
            first, last = int(bounds[index]), int(bounds[index + 1])
            stretch = blocks.stretch(first, last)
            if self._is_left_over(stretch):
                left_over[first:last] = True
            else:
                offsets[first:last] = self._place_stretch(stretch, room)
        if left_over.any():
            offsets[left_over] = pack_greedily(blocks.only(left_over), room, self._allowance)
        return offsets

    def _is_left_over(self, stretch: Blocks) -> bool:
        """Once the steps are spent, small new stretches are packed in one go: there may be a hundred thousand."""
        is_small = len(stretch) <= parameters.MOST_BLOCKS_UNSHRUNK
        return self._allowance.is_spent and is_small and stretch.key() not in self._known

    def _place_stretch(self, blocks: Blocks, room: int) -> np.ndarray:
        self._allowance.spend(parameters.STEPS_A_LOOKUP)
        key = blocks.key()
        if key not in self._known:
            self._known[key] = _Progress(blocks.stacked())
        progress = self._known[key]
        if (room, self._search) in progress.tried or self._is_done(blocks, room, progress):
            return progress.best
        progress.tried.add((room, self._search))
        for offsets in self._attempts(blocks, room, progress):
            progress.best, progress.is_packed = min(progress.best, offsets, key=blocks.height), True
            if self._is_done(blocks, room, progress):
                break
        return progress.best

    def _is_done(self, blocks: Blocks, room: int, progress: _Progress) -> bool:
        return (progress.is_packed and self._allowance.is_spent) or blocks.height(progress.best) <= room

    def _attempts(self, blocks: Blocks, room: int, progress: _Progress) -> Iterator[np.ndarray]:
        """Packings of one stretch, the cheapest first."""
        is_long = len(blocks) > parameters.MOST_BLOCKS_PACKED_WHOLE
        was_set_aside = False
        if len(blocks) > parameters.MOST_BLOCKS_UNSHRUNK and not self._allowance.is_spent:
            self._allowance.spend(len(blocks) * parameters.STEPS_TO_SHRINK_A_BLOCK)
            aside = long_lived(blocks, room)
            was_set_aside = bool(aside.any())
            if was_set_aside:
                yield self._set_aside(blocks, aside, room)
            fold = None if was_set_aside and is_long else self._fold(blocks, room)
            if fold is not None:
                yield self.place(fold.blocks, room)[fold.holders] + fold.inner

        if not progress.was_packed_greedily and not (is_long and progress.is_packed):
            progress.was_packed_greedily = True
            yield pack_greedily(blocks, room, self._allowance)

        # If blocks were set aside, the search has already had the rest, which is the same problem made easier.
        can_fit = len(blocks) <= parameters.MOST_BLOCKS_SEARCHED and blocks.peak() <= room
        if self._search is not None and can_fit and not was_set_aside:
            steps = min(parameters.ONE_SEARCH_STEPS, parameters.ONE_SEARCH_SHARE * self._allowance.left)
            yield from self._search(blocks, room, progress.best, self._allowance.part(steps))

    def _set_aside(self, blocks: Blocks, aside: np.ndarray, room: int) -> np.ndarray:
        """Stacks the blocks marked `aside` at the bottom, and packs the others above them."""
        offsets, floor = np.zeros(len(blocks), np.int64), int(blocks.sizes[aside].sum())
        offsets[aside] = blocks.only(aside).stacked()
        offsets[~aside] = floor + self.place(blocks.only(~aside), room - floor)
        return offsets

    def _fold(self, blocks: Blocks, room: int) -> _Fold | None:
        """Makes one block of each list, and then of each run of temporaries. Folding can raise the peak, so it folds
        less and less until the peak is within the room. None if there is too little to fold."""
        leaders, in_list = lists(blocks, room)
        listed, list_of = blocks.merged(leaders, in_list)
        folds = []
        for longest_life in parameters.TEMPORARY_LIVES:
            self._allowance.spend(parameters.STEPS_A_CALL + len(listed) * parameters.STEPS_TO_SHRINK_A_BLOCK)
            runs = list(temporaries(listed, longest_life))
            if any(len(run) == len(blocks) for run in runs):  # packing that run is the very problem at hand
                return None
            blocks_left = len(listed) - sum(len(run) - 1 for run in runs)
            if blocks_left > parameters.MOST_LEFT_BY_FOLDING * len(blocks):
                break
            fold = self._share_scratch(listed, runs)
            if fold is None:
                break
            folds.append(_Fold(fold.blocks, fold.holders[list_of], fold.inner[list_of] + in_list))
            if fold.blocks.peak() <= room:
                break
        return min(folds, key=lambda fold: fold.blocks.peak(), default=None)

    def _share_scratch(self, blocks: Blocks, runs: list[np.ndarray]) -> _Fold | None:
        """Packs each run of temporaries into one scratch block. None if the steps run out."""
        leaders, inner = np.arange(len(blocks)), np.zeros(len(blocks), np.int64)
        packed: dict[tuple[bytes, bytes], np.ndarray] = {}
        for run in runs:
            self._allowance.spend(parameters.STEPS_A_LOOKUP)
            if self._allowance.is_spent:
                return None
            scratch = Blocks(blocks.sizes[run], run.searchsorted(blocks.ends[run]))
            key = scratch.key()
            if key not in packed:
                packed[key] = self.place(scratch, scratch.peak())
            leaders[run], inner[run] = run[0], packed[key]
        return _Fold(*blocks.merged(leaders, inner), inner)
