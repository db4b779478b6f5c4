"""Processes of one job that are known to share a virtual card, as a script and its vLLM engine do.

One says what it holds, in a file. Another takes that off its own card, at moments that are the same in every run.
"""

from __future__ import annotations

import json
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

from ..allocators import Allocator
from ..devices.whole_file import whole_file
from .capture import PROCESSES
from .measurement import Measurement
from .processes import is_running


class Neighbours:
    def __init__(self, measurement: Measurement) -> None:
        self._measurement, self._folder = measurement, measurement.folder / PROCESSES

    def held_bytes(self, card: int) -> int:
        """By this process."""
        gpu, allocator = self._measurement.gpu, self._measurement.allocator
        if not (gpu and allocator and gpu.has_context(card)):
            return 0
        return gpu.used_bytes(card) - allocator.on_card(card).device.others_bytes

    def tell(self, held: dict[int, int]) -> None:
        """What this process holds of each card from now on."""
        assert self._measurement.gpu
        by_number = {self._measurement.gpu.number_of(card): size for card, size in held.items()}
        with whole_file(self._folder / f"holds-{os.getpid()}") as partial:
            partial.write_text(json.dumps(by_number))

    def make_room(self) -> None:
        """For what the others hold now. It does nothing until CUDA has started."""
        gpu, allocator, held = self._measurement.gpu, self._measurement.allocator, Counter[str]()
        if not (gpu and allocator):
            return
        for path in filter(_is_anothers, self._folder.glob("holds-*[0-9]")):
            held.update(json.loads(path.read_bytes()))
        for card in range(gpu.cards):
            size_bytes = held[str(gpu.number_of(card))]
            with gpu.making_no_context():
                self._leave(allocator.on_card(card), self._measurement.device.others_bytes + size_bytes)
            gpu.let_others_hold(card, size_bytes)

    def allocations(self) -> dict[int, int | None]:
        """How many this process has made on each card."""
        return {each.card(): each.stats().allocations for each in self._measurement.cards()}

    def least_spare_bytes(self, allocations_before: dict[int, int | None]) -> int | None:
        """Beside the others, on the cards where this process has had tensors since it had made so many allocations."""
        spare = []
        for each in self._measurement.cards():
            stats = each.stats()
            has_rested = stats.allocations is not None and stats.allocations == allocations_before.get(each.card())
            most_bytes = stats.live_bytes if has_rested else stats.peak_live_bytes
            if most_bytes and each.device.others_bytes > self._measurement.device.others_bytes:
                spare.append(each.room.card_bytes - most_bytes)
        return min(spare, default=None)

    def _leave(self, allocator: Allocator, size_bytes: int) -> None:
        """The card itself holds any allocator back but a pool, which has its room already."""
        if size_bytes == allocator.device.others_bytes:
            return
        device = allocator.device = replace(allocator.device, others_bytes=size_bytes)
        allocator.room = allocator.room_for(self._measurement.settings.budget_bytes, device.total_bytes)
        if allocator.takes_whole_cap:
            allocator.follow_fraction(allocator.room.cap_bytes / device.total_bytes)


def _is_anothers(path: Path) -> bool:
    pid = int(path.name.rpartition("-")[2])
    return pid != os.getpid() and is_running(pid)
