"""Chunked, CPU-offloaded inference for Llama-like models and mixtures of experts, in plain PyTorch.

`load_model` and `Engine` import torch when first used; the rest is plain data.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .architecture import Architecture
from .config_fields import UnsupportedModel
from .settings import Settings

if TYPE_CHECKING:
    from .engine import Engine
    from .loader import load_model

__all__ = ["Architecture", "Engine", "Settings", "UnsupportedModel", "load_model"]


def __getattr__(name: str) -> Any:
    if module := {"Engine": ".engine", "load_model": ".loader"}.get(name):
        return getattr(importlib.import_module(module, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
