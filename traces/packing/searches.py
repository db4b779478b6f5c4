"""The searches that take over where greedy packing ends too high. docs/design/planner.md says what each is for."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from . import native, parameters
from .allowance import Allowance
from .blocks import Blocks
from .exact import pack_exactly
from .greedy import pack_greedily
from .peaks import Peaks
from .periodic import repeating_offsets

# It takes the blocks, the room, the best offsets so far and an allowance, and yields other packings. They are all
# sound, but need not be lower.
Search = Callable[[Blocks, int, np.ndarray, Allowance], Iterator[np.ndarray]]


def _repeat_layers(blocks: Blocks, room: int, _best: np.ndarray, allowance: Allowance) -> Iterator[np.ndarray]:
    """Packs the blocks that repeat, adds the others greedily, and moves whichever of those stick out."""
    mending_steps = parameters.MENDING_SHARE * allowance.left
    for pinned in repeating_offsets(blocks, room, allowance):
        offsets = pack_greedily(blocks, room, allowance, pinned)
        yield native.reinserted(blocks, room, offsets, allowance.part(mending_steps))


def _move_blocks(blocks: Blocks, room: int, best: np.ndarray, allowance: Allowance) -> Iterator[np.ndarray]:
    """Improves the best packing so far, a few blocks at a time."""
    if blocks.pairs() <= parameters.MOST_REINSERTION_PAIRS:
        yield native.reinserted(blocks, room, best, allowance.part(parameters.REINSERTION_SHARE * allowance.left))


def _pack_peaks_first(blocks: Blocks, room: int, _best: np.ndarray, allowance: Allowance) -> Iterator[np.ndarray]:
    """Packs the blocks that are live when memory is nearly full, and adds the others greedily."""
    steps_a_share = allowance.left / len(parameters.PEAK_SHARES)
    stack_counts_tried = set()
    for share in parameters.PEAK_SHARES:
        if allowance.is_spent:
            return
        peaks = Peaks(blocks, share)
        stacks = peaks.stacks
        if len(stacks) > parameters.MOST_STACKS or len(stacks) in stack_counts_tried:
            continue
        stack_counts_tried.add(len(stacks))
        offsets = pack_greedily(stacks, room, allowance)
        if stacks.height(offsets) > room:
            offsets = pack_exactly(stacks, room, allowance.part(steps_a_share))
        if stacks.height(offsets) <= room:
            allowance.spend(len(blocks) * parameters.STEPS_TO_PIN_A_BLOCK)
            yield pack_greedily(blocks, room, allowance, peaks.pins(offsets))


def _try_everything(blocks: Blocks, room: int, _best: np.ndarray, allowance: Allowance) -> Iterator[np.ndarray]:
    """Gives all the blocks to the exact search. The steps that it cannot use go to moving blocks in its packing."""
    if blocks.pairs() <= parameters.MOST_EXACT_PAIRS:
        offsets = pack_exactly(blocks, room, allowance)
        yield offsets
        yield native.reinserted(blocks, room, offsets, allowance)


# Those that soonest succeed, or soonest find that they do not apply, come first.
SEARCHES: tuple[Search, ...] = (_repeat_layers, _move_blocks, _pack_peaks_first, _try_everything)
