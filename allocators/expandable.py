"""PyTorch's caching allocator with expandable segments."""

from __future__ import annotations

from dataclasses import dataclass

from ..devices.units import MIB
from .caching import Caching


@dataclass
class Expandable(Caching):
    name = "expandable"
    expandable_segments = True

    def _overshoot_bytes(self) -> int:
        # PyTorch checks its limit with the request rounded to 2 MiB, and then maps whole pages of 20 MiB.
        return 18 * MIB
