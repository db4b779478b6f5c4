"""Where one layer's keys and values live. Token t has the place t modulo the number of places, so a sliding layer,
which has one place for each token of its window, writes over what it can no longer see.

    0 ............ len(resident) ............ places
      on the card                pinned host memory

A tensor's first dimension is tokens, so any run of places is one contiguous copy.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from .ring import Slot


class Run(NamedTuple):
    """Tokens that lie side by side."""

    first: int  # the position of the first in the sequence
    stored: Tensor
    on_card: bool


@dataclass
class LayerKV:
    places: int
    resident: Tensor
    host: Tensor  # the last places. If prefill borrows `resident`, all of them
    decode_buffer: Slot | None  # None if all places are on the card

    def __post_init__(self) -> None:
        self.card_places = len(self.resident)  # 0 while prefill borrows them

    def runs(self, start: int, stop: int, most_host_tokens: int | None = None) -> Iterator[Run]:
        """The places of the tokens from `start` to `stop`, or of as many of the last as the layer keeps."""
        first = max(start, stop - self.places)
        while first < stop:
            place, count = first % self.places, stop - first
            if on_card := place < self.card_places:
                stored = self.resident[place : place + count]
            else:
                stored = self.host[place - (self.places - len(self.host)) :][: min(count, most_host_tokens or count)]
            yield Run(first, stored, on_card)
            first += len(stored)

    def take_from(self, slot: Slot, start: int, stop: int) -> None:
        """Stores the tokens from `start` to `stop`, which the slot holds."""
        runs = list(self.runs(start, stop))
        for run in (run for run in runs if run.on_card):
            with slot.computing() as buffer:
                run.stored.copy_(buffer[run.first - start :][: len(run.stored)])
        for run in (run for run in runs if not run.on_card):
            slot.store(run.stored, run.first - start)
