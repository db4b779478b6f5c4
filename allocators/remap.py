"""Our allocator for jobs without a plan: a block that fits no gap gets a second mapping of several."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .core import address_of, choosing, core
from .interface import AllocatorError, Functions
from .pluggable import Pluggable


@dataclass
class Remap(Pluggable):
    name = "remap"
    takes_whole_cap = False
    gives_memory_back = serves_several_cards = _tells_reserved = True

    def _require_of_driver(self, problem: bytes | None) -> None:
        if problem:
            raise AllocatorError(f"remap cannot start: {problem.decode()}. allocator=arena needs no virtual memory")

    def open_pool(self, cap_bytes: int) -> Functions:
        native = core()
        self._require_of_driver(native.remap_open(cap_bytes))
        optional = native.remap_largest_free, native.remap_empty_cache, native.remap_limit
        return Functions(native.remap_allocate, native.remap_deallocate, *optional)

    def close_pool(self) -> None:
        core().remap_close()

    def _share_with_peers(self) -> None:
        with choosing(self._card) as native:
            self._require_of_driver(native.wrapper_call_backend(address_of(native.remap_share_with_peers)))

    def _prove_active(self) -> None:
        self._require_of_driver(core().remap_prove_aliases())
        super()._prove_active()
        self.reopen(self._opened_bytes)  # so that blocks go exactly where they do in a replay

    def reserved_bytes(self) -> int:
        return self._wrapper_stats().reserved_bytes

    def details(self) -> dict[str, Any]:
        with choosing(self._card) as native:
            return {"page_moves": native.remap_page_moves()}
