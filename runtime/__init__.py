"""Chunked, CPU-offloaded inference for the causal language models of transformers.

`load_model`, `Engine` and `offloaded_cache` import torch when first used; the rest is plain data.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .architecture import Architecture
from .config_fields import UnsupportedModel
from .settings import Settings

if TYPE_CHECKING:
    from .adapter.generate import offloaded_cache
    from .engine import Engine
    from .loader import load_model

__all__ = ["Architecture", "Engine", "Settings", "UnsupportedModel", "load_model", "offloaded_cache"]
_IMPORTED_LATER = {"Engine": ".engine", "load_model": ".loader", "offloaded_cache": ".adapter.generate"}


def __getattr__(name: str) -> Any:
    if module := _IMPORTED_LATER.get(name):
        return getattr(importlib.import_module(module, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
