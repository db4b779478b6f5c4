"""Our allocator for jobs without a plan: it backs only the pages that live blocks touch, and moves them when full."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from .core import core
from .interface import AllocatorError, Functions, Stats
from .pluggable import Pluggable


@dataclass
class Remap(Pluggable):
    name = "remap"
    takes_whole_cap = False
    gives_memory_back = True
    keeps_own_peak = True

    def open_pool(self, cap_bytes: int) -> Functions:
        native = core()
        if problem := native.remap_open(cap_bytes):
            raise AllocatorError(f"remap cannot start: {problem.decode()}. allocator=arena needs no virtual memory")
        return Functions(
            native.remap_allocate, native.remap_deallocate, native.remap_largest_free, native.remap_empty_cache
        )

    def close_pool(self) -> None:
        core().remap_close()

    def reserved_bytes(self) -> int:
        return core().remap_reserved_bytes()

    def recent_stats(self) -> Stats:
        return replace(super().recent_stats(), peak_reserved_bytes=core().remap_peak_reserved_bytes())

    def _reset_counted_peak(self) -> None:
        super()._reset_counted_peak()
        core().remap_reset_peak()

    def details(self) -> dict[str, Any]:
        return {"page_moves": core().remap_page_moves()}
