"""Packs blocks that repeat with a period, such as a model's layers, by solving a few periods bent into a circle.

It is for problems that are tight in every period and whose blocks live on into the next. omnimalloc's exact search
solves a few periods of those but is swamped by dozens, and it has no way to say that the last must lead into the first.
"""

from __future__ import annotations

import itertools
import time

import numpy as np

from .blocks import Blocks

_LONGEST_PERIOD = 100
_PERIODS_IN_A_CIRCLE = (1, 2, 3, 4, 5, 6)
_STEPS = 400  # of one search, before another starts with the blocks in a new order
_FAR = 1 << 60


def find_period(blocks: Blocks) -> tuple[int, int] | None:
    """Its length, and where one begins in the middle of the blocks."""
    lifetimes, middle = blocks.lifetimes, len(blocks) // 2
    for period in range(1, min(_LONGEST_PERIOD, len(blocks) // 8) + 1):
        same = (blocks.sizes[period:] == blocks.sizes[:-period]) & (lifetimes[period:] == lifetimes[:-period])
        if same.mean() > 0.7 and same[middle : middle + period].all():
            return period, middle
    return None


class _Circle:
    """Builds upwards: the lowest place where a block can lie gets one, or is given up. Any packing can be built so."""

    def __init__(self, sizes: np.ndarray, lifetimes: np.ndarray, room: int) -> None:
        times = np.arange(len(sizes))
        live = np.unique((times - times[:, None]) % len(sizes) < lifetimes[:, None], axis=1)
        implied = (live[:, :, None] <= live[:, None, :]).all(0).sum(1) > 1  # by a moment with these blocks and more
        self._live, self._sizes, self._room = live[:, ~implied], sizes, room  # [blocks, moments]

    def search(self, rng: np.random.Generator) -> dict[int, int] | None:
        self._rank = -self._live.sum(1) * rng.uniform(0.3, 1.7, len(self._sizes))
        self._steps = 0
        blocks, moments = self._live.shape
        return self._extend(np.zeros(moments, np.int64), np.arange(blocks), np.full(blocks, -1))

    def _extend(self, skyline: np.ndarray, left: np.ndarray, refused: np.ndarray) -> dict[int, int] | None:
        """`refused` has the height at which each block has been tried in vain."""
        if not len(left):
            return {}
        live, self._steps = self._live[left], self._steps + 1
        floors, load = (live * skyline).max(1), self._sizes[left] @ live
        if self._steps > _STEPS or not (open_ := floors > refused[left]).any():
            return None
        height = int(floors[open_].min())
        lowest = np.where(open_, floors, np.maximum(floors, height) + self._sizes[left].min())
        if ((np.where(live, lowest[:, None], _FAR).min(0) + load > self._room) & (load > 0)).any():
            return None
        ready = left[open_ & (floors == height)]
        slack = np.where(self._live[ready].any(0), self._room - height - load, _FAR)
        tightest, refused = slack.argmin(), refused.copy()
        for block in sorted(ready[self._live[ready, tightest]].tolist(), key=lambda each: self._rank[each]):
            raised = np.where(self._live[block], height + self._sizes[block], skyline)
            if (rest := self._extend(raised, left[left != block], refused)) is not None:
                return rest | {block: height}
            refused[block] = height
        return self._extend(skyline, left, refused) if slack[tightest] > 0 else None


def periodic_offsets(blocks: Blocks, room: int, seconds: float) -> np.ndarray | None:
    """An offset for each block that follows the period, and -1 for the others: at the ends, or too small to matter."""
    if (found := find_period(blocks)) is None:
        return None
    (period, first), rng, deadline = found, np.random.default_rng(0), time.monotonic() + seconds
    sizes, lifetimes = blocks.sizes[first : first + period], blocks.lifetimes[first : first + period]
    matters = sizes * 200 > room
    circles = []
    for count in _PERIODS_IN_A_CIRCLE:
        if lifetimes.max() <= count * period and 0 < count * matters.sum() <= 120:
            kept = np.tile(matters, count)
            before = np.append(0, np.cumsum(np.tile(kept, 2)))
            starts = np.flatnonzero(kept)
            spans = before[starts + np.tile(lifetimes, count)[kept]] - before[starts]
            circles.append((kept, _Circle(np.tile(sizes, count)[kept], spans, room)))
    for kept, circle in itertools.cycle(circles):
        if time.monotonic() > deadline:
            break
        if (placed := circle.search(rng)) is not None:
            around = np.full(len(kept), -1)
            around[kept] = [placed[block] for block in range(len(placed))]
            phase = np.arange(len(blocks)) - first
            follows = (blocks.sizes <= sizes[phase % period]) & (blocks.lifetimes <= lifetimes[phase % period])
            return np.where(follows, around[phase % len(kept)], -1)
    return None
