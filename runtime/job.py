"""What a schedule is given."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from .kv_cache import KVCache
from .layer import Halves
from .model import Model
from .settings import Settings


@dataclass(frozen=True)
class Job:
    model: Model
    cache: KVCache
    settings: Settings
    halves: Halves
    progress: Callable[[float], None]  # called with the share of the prefill that is done
