"""Serves each request at an offset that was planned, with an arena for whatever differs."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..devices.units import format_bytes
from .core import choosing, core
from .interface import AllocatorError, Functions
from .pluggable import Pluggable

_WORD_BYTES = 8


class AtOffsets(Pluggable):
    name = "planned"
    serves_several_cards = True
    _tells_reserved = True  # it never changes

    def columns(self) -> bytes:
        """Of a plan that has been checked: the size of every request, then the offset of every one."""
        raise NotImplementedError

    def open_pool(self, cap_bytes: int) -> Functions:
        columns = self.columns()
        half = len(columns) // 2
        if not core().planned_open(cap_bytes, columns[:half], columns[half:], half // _WORD_BYTES):
            raise AllocatorError(f"the card refused a slab of {format_bytes(cap_bytes)}: lower utilization")
        self._slab_bytes = cap_bytes
        return Functions(core().planned_allocate, core().planned_deallocate, core().planned_largest_free)

    def close_pool(self) -> None:
        core().planned_close()

    def reserved_bytes(self) -> int:
        return self._slab_bytes

    def _prove_active(self) -> None:
        super()._prove_active()
        core().planned_rewind(0)  # the proof's request is not the program's

    def details(self) -> dict[str, Any]:
        with choosing(self._card) as native:
            hits, misses = (native.planned_hits(), native.planned_misses()) if self._functions else (0, 0)
        return {"plan_misses": misses, "plan_hit_rate": hits / (hits + misses) if hits + misses else None}


@dataclass
class FromColumns(AtOffsets):
    """For a job's own Python, which may lack the NumPy that reads and checks a plan."""

    file: str

    def columns(self) -> bytes:
        return Path(self.file).read_bytes()
