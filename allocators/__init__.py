"""CUDA allocators behind one interface. Importing this package does not import torch."""

from .interface import Allocator, AllocatorError, Functions, Oom, Stats, load_backend

__all__ = ["Allocator", "AllocatorError", "Functions", "Oom", "Stats", "load_backend"]
