"""Our arena: one slab the size of the cap, taken at the start. Natively, it is the planned allocator with no plan."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .offsets import AtOffsets


@dataclass
class Arena(AtOffsets):
    name = "arena"

    def columns(self) -> bytes:
        return b""

    def details(self) -> dict[str, Any]:
        return {}
