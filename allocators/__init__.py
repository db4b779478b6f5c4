"""CUDA allocators behind one interface. Importing this package needs only the standard library."""

import importlib
from typing import Any

from .interface import Allocator, AllocatorError, Functions, Oom, Stats, load_backend
from .pluggable import Pluggable

__all__ = ["Allocator", "AllocatorError", "Functions", "Oom", "Pluggable", "Stats", "load_backend"]


def __getattr__(name: str) -> Any:
    """`install` reads the presets, which takes YAML."""
    if name == "install":
        return importlib.import_module(".standalone", __name__).install
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
