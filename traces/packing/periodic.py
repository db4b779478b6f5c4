"""Packs blocks that repeat, such as a model's layers, by packing a few repeats and using their offsets for all.

A layer's blocks may live on into the next, so the last of those few must fit in front of the first. Time is therefore
treated as a circle: a block that lives past the end is live again at the beginning. omnimalloc's exact search has no
way to say that, and is swamped by dozens of layers.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from . import native, parameters
from .allowance import Allowance
from .blocks import UNPLACED, Blocks

_MOST_MOMENTS = 64  # the native search keeps a bit for each in one word


def find_period(blocks: Blocks) -> tuple[int, int] | None:
    """The fewest blocks after which sizes and lifetimes mostly repeat, and the index at which a typical repeat
    begins. None if they do not repeat."""
    sizes, lifetimes, middle = blocks.sizes, blocks.lifetimes, len(blocks) // 2
    longest = min(parameters.LONGEST_PERIOD, len(blocks) // parameters.LEAST_PERIODS)
    for period in range(1, longest + 1):
        repeats = (sizes[period:] == sizes[:-period]) & (lifetimes[period:] == lifetimes[:-period])
        if repeats.mean() > parameters.LEAST_REPEATING_SHARE and repeats[middle : middle + period].all():
            return period, middle
    return None


class _Circle:
    """A few periods whose end leads into their beginning. Only the blocks that are `kept` get offsets."""

    def __init__(self, sizes: np.ndarray, lifetimes: np.ndarray, kept: np.ndarray) -> None:
        times = np.arange(len(sizes))
        ages = (times - times[:, None]) % len(sizes)  # [blocks, times]
        self.live = _fullest_moments((ages < lifetimes[:, None])[kept])  # [kept blocks, moments]
        self._sizes, self._kept = sizes[kept], kept

    def search(self, room: int, seed: int, allowance: Allowance) -> np.ndarray | None:
        offsets = native.pack_circle(self._sizes, self.live, room, seed, allowance)
        if offsets is None:
            return None
        around = np.full(len(self._kept), UNPLACED)
        around[self._kept] = offsets
        return around


def _fullest_moments(live: np.ndarray) -> np.ndarray:
    """Drops each column of [blocks, times] whose blocks are all live at some other time too: it adds no constraint."""
    live = np.unique(live, axis=1)
    is_within = np.all(live[:, :, None] <= live[:, None, :], axis=0)  # [times, times]
    np.fill_diagonal(is_within, False)
    return live[:, ~is_within.any(1)]


def _circles(sizes: np.ndarray, lifetimes: np.ndarray, room: int) -> Iterator[_Circle]:
    """The circles that can be made of one period's blocks, and are small enough to search."""
    matters = sizes > parameters.NEGLIGIBLE_SHARE * room
    for count in parameters.PERIODS_IN_A_CIRCLE:
        meets_itself = lifetimes.max() > count * len(sizes)
        if meets_itself or not 0 < count * matters.sum() <= parameters.MOST_CIRCLE_BLOCKS:
            continue
        circle = _Circle(np.tile(sizes, count), np.tile(lifetimes, count), np.tile(matters, count))
        if circle.live.shape[1] <= _MOST_MOMENTS:
            yield circle


def repeating_offsets(blocks: Blocks, room: int, allowance: Allowance) -> Iterator[np.ndarray]:
    """Different packings of the blocks that repeat, for as long as the steps last. The other blocks, which are at the
    ends or too small to matter, get UNPLACED."""
    found = find_period(blocks)
    if found is None:
        return
    period, first = found
    sizes, lifetimes = blocks.sizes[first : first + period], blocks.lifetimes[first : first + period]
    position = np.arange(len(blocks)) - first
    fits_its_slot = (blocks.sizes <= sizes[position % period]) & (blocks.lifetimes <= lifetimes[position % period])
    for seed, circle in enumerate(itertools.cycle(_circles(sizes, lifetimes, room))):
        if allowance.is_spent:
            return
        around = circle.search(room, seed, allowance)
        if around is not None:
            yield np.where(fits_its_slot, around[position % len(around)], UNPLACED)
