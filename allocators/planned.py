"""Serves each request at an offset that was planned from a dry run, with an arena for whatever differs."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..devices.units import format_bytes
from .core import core
from .interface import AllocatorError, Functions
from .plan import Plan, PlanError
from .pluggable import Pluggable


@dataclass
class Planned(Pluggable):
    name = "planned"
    plan: str | None = None  # a saved plan; a trial without one makes its own
    cache: bool = True  # whether a trial may reuse the plan of an identical one

    def __post_init__(self) -> None:
        if not isinstance(self.cache, bool):
            raise ValueError(f"cache must be true or false, not {self.cache!r}")
        try:
            self.in_use = None if self.plan is None else Plan.load(Path(str(self.plan)).expanduser())
        except PlanError as error:
            raise ValueError(f"plan: {error}") from error

    def open_pool(self, cap_bytes: int) -> Functions:
        if self.in_use is None:
            raise AllocatorError("the planned allocator has no plan: pass plan=FILE, the plan.zip of a trial")
        sizes, offsets = (np.ascontiguousarray(self.in_use.requests[column]) for column in ("bytes", "offset"))
        if not core().planned_open(cap_bytes, sizes.ctypes.data, offsets.ctypes.data, len(sizes)):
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
        hits, misses = (core().planned_hits(), core().planned_misses()) if self._functions else (0, 0)
        return {
            "plan_bytes": self.in_use and self.in_use.size_bytes,
            "plan_misses": misses,
            "plan_hit_rate": hits / (hits + misses) if hits + misses else None,
        }
