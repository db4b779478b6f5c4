"""Lifetimes and sizes as the planner sees them, and the ways in which many blocks can be treated as fewer."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from .parameters import LEAST_LIST_LENGTH, LONG_LIFE_SHARE, MOST_LIST_GAP

UNPLACED = -1  # in place of an offset


class Blocks:
    """A packing problem: block i has `sizes[i]` bytes, and is live from time i up to, not including, `ends[i]`.

    Time counts the blocks that have started, so a layer's blocks look the same wherever in a trace they are.
    """

    def __init__(self, sizes: np.ndarray, ends: np.ndarray) -> None:
        self.sizes, self.ends = sizes, ends

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def lifetimes(self) -> np.ndarray:
        return self.ends - np.arange(len(self))

    def key(self) -> tuple[bytes, bytes]:
        """Equal for equal problems, and hashable."""
        return self.sizes.tobytes(), self.ends.tobytes()

    def pairs(self) -> int:
        """How many pairs of blocks are live together, which is what makes a problem costly."""
        return int(self.lifetimes.sum()) - len(self)

    def only(self, kept: np.ndarray) -> Blocks:
        """The problem with just the blocks for which `kept` is true."""
        return Blocks(self.sizes[kept], totals_before(kept)[self.ends[kept]])

    def load(self) -> np.ndarray:
        """Live bytes at each time."""
        leaving = _sum_at(self.ends, self.sizes, len(self) + 1)[:-1]
        return np.cumsum(self.sizes - leaving)

    def peak(self) -> int:
        """The most bytes that are live at once. No packing is lower."""
        return int(self.load().max(initial=0))

    def height(self, offsets: np.ndarray) -> int:
        """The memory that a packing with these offsets takes."""
        return int((offsets + self.sizes).max(initial=0))

    def stacked(self) -> np.ndarray:
        """Offsets that put each block on top of the one before, sharing nothing."""
        return np.cumsum(self.sizes) - self.sizes

    def stretch_bounds(self) -> np.ndarray:
        """The times that no block lives across, from 0 to the end. Between two of them lies a stretch."""
        all_have_ended = np.maximum.accumulate(self.ends) == np.arange(1, len(self) + 1)
        return np.append(0, np.flatnonzero(all_have_ended) + 1)

    def stretch(self, first: int, last: int) -> Blocks:
        """The blocks between two of `stretch_bounds`, as a problem of their own."""
        return Blocks(self.sizes[first:last], self.ends[first:last] - first)

    def merged(self, leaders: np.ndarray, inner: np.ndarray) -> tuple[Blocks, np.ndarray]:
        """Makes one block of each group. Block i joins block `leaders[i]`, the first of its group, at offset
        `inner[i]` within it. Returns the groups, and each block's index among them."""
        sizes, ends = self.sizes.copy(), self.ends.copy()
        np.maximum.at(sizes, leaders, inner + self.sizes)
        np.maximum.at(ends, leaders, self.ends)
        leads = leaders == np.arange(len(self))
        return Blocks(sizes, ends).only(leads), totals_before(leads)[leaders]


def totals_before(values: np.ndarray) -> np.ndarray:
    """The sum of the values before each index, and last the sum of all."""
    return np.append(0, np.cumsum(values))


def _sum_at(places: np.ndarray, sizes: np.ndarray, length: int) -> np.ndarray:
    totals = np.zeros(length, np.int64)
    np.add.at(totals, places, sizes)
    return totals


class Runs:
    """Divides a sequence into runs of neighbours. `begins` is true at the first item of each."""

    def __init__(self, begins: np.ndarray) -> None:
        self.firsts = np.flatnonzero(begins)
        self.lasts = np.append(self.firsts[1:], len(begins)) - 1
        self.of_item = np.cumsum(begins) - 1

    def stacked(self, sizes: np.ndarray) -> np.ndarray:
        """Offsets that put each item on top of the one before, starting from 0 in each run."""
        below = np.cumsum(sizes) - sizes
        return below - below[self.firsts][self.of_item]


def long_lived(blocks: Blocks, room: int) -> np.ndarray:
    """Marks blocks, such as weights, that can keep an address for the whole stretch: the longest-lived ones, and as
    many as leave the peak of the others within what remains of the room."""
    lifetimes = blocks.lifetimes
    candidates = np.flatnonzero(lifetimes > LONG_LIFE_SHARE * len(blocks))
    candidates = candidates[np.argsort(-lifetimes[candidates], kind="stable")]

    def longest(count: int) -> np.ndarray:
        marked = np.zeros(len(blocks), bool)
        marked[candidates[:count]] = True
        return marked

    least, most = 0, len(candidates)
    while least < most:
        count = (least + most + 1) // 2
        aside = longest(count)
        if blocks.sizes[aside].sum() + blocks.only(~aside).peak() <= room:
            least = count
        else:
            most = count - 1
    return longest(least)


def lists(blocks: Blocks, room: int) -> tuple[np.ndarray, np.ndarray]:
    """Finds equal blocks that are made one after another and freed together, like a list of chunks, and returns the
    arguments for `Blocks.merged`. A list is left apart if having all its memory from the start would pass the room."""
    index = np.arange(len(blocks))
    order = np.lexsort((index, blocks.sizes, blocks.ends))  # puts the members of a list side by side
    differs = (np.diff(blocks.ends[order]) != 0) | (np.diff(blocks.sizes[order]) != 0)
    runs = Runs(np.append(True, differs | (np.diff(order) > MOST_LIST_GAP)))
    first_members, last_members = order[runs.firsts], order[runs.lasts]

    def joining(chosen_runs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        leaders, inner = index.copy(), np.zeros(len(blocks), np.int64)
        is_member = chosen_runs[runs.of_item]
        leaders[order[is_member]] = first_members[runs.of_item][is_member]
        inner[order[is_member]] = runs.stacked(blocks.sizes[order])[is_member]
        return leaders, inner

    is_long = runs.lasts - runs.firsts + 1 >= LEAST_LIST_LENGTH
    leaders, _ = joining(is_long)
    taken_early = np.cumsum(_sum_at(leaders, blocks.sizes, len(blocks)) - blocks.sizes)
    overflows_before = totals_before(blocks.load() + taken_early > room)
    fits_while_filling = overflows_before[last_members] == overflows_before[first_members]
    return joining(is_long & fits_while_filling)


def temporaries(blocks: Blocks, longest_life: int) -> Iterator[np.ndarray]:
    """The indices of each run of short-lived blocks during which no longer-lived block starts or ends. Nothing else
    changes meanwhile, so a run can share one scratch block."""
    index, lasting = np.arange(len(blocks)), blocks.lifetimes > longest_life
    is_change = np.append(lasting, False)
    is_change[blocks.ends[lasting]] = True
    interval = np.cumsum(is_change)  # numbers the intervals between changes
    inside = index[~lasting & (interval[:-1] == interval[blocks.ends - 1])]
    runs = Runs(np.append(True, np.diff(interval[inside]) != 0))
    several = runs.lasts > runs.firsts
    for first, last in zip(runs.firsts[several].tolist(), runs.lasts[several].tolist(), strict=True):
        yield inside[first : last + 1]
