"""CUDA allocators behind one interface. Importing this package does not import torch."""

from .interface import Allocator, AllocatorError, Functions, Oom, Stats, load_backend
from .pluggable import Pluggable
from .standalone import install

__all__ = ["Allocator", "AllocatorError", "Functions", "Oom", "Pluggable", "Stats", "install", "load_backend"]
