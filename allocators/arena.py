"""Our arena: one slab the size of the cap, taken at the start."""

from __future__ import annotations

from dataclasses import dataclass

from ..devices.units import format_bytes
from .core import core
from .interface import AllocatorError, Functions
from .pluggable import Pluggable


@dataclass
class Arena(Pluggable):
    name = "arena"

    def open_pool(self, cap_bytes: int) -> Functions:
        if not core().arena_open(cap_bytes):
            raise AllocatorError(f"the card refused a slab of {format_bytes(cap_bytes)}: lower utilization")
        self._slab_bytes = cap_bytes
        return Functions(core().arena_allocate, core().arena_deallocate, core().arena_largest_free)

    def close_pool(self) -> None:
        core().arena_close()

    def reserved_bytes(self) -> int:
        return self._slab_bytes
