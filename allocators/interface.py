"""What every allocator offers."""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

from ..devices import Device
from ..devices.device import Room


class AllocatorError(RuntimeError):
    """The allocator cannot be used here, or is not the one that is active."""


@dataclass(frozen=True)
class Stats:
    live_bytes: int  # as requested, before any rounding
    peak_live_bytes: int
    reserved_bytes: int  # taken from the device
    peak_reserved_bytes: int
    allocations: int


@dataclass(frozen=True)
class Oom:
    """The moment a request failed. Every allocator raises torch.OutOfMemoryError and keeps one of these."""

    requested_bytes: int
    live_bytes: int
    reserved_bytes: int
    largest_free_bytes: int | None


class Allocator(ABC):
    """A backend is a dataclass whose fields are its options, checked in `__post_init__` by raising ValueError.

    Its module must import without torch, so that options can be checked before a trial starts.
    """

    name: ClassVar[str]
    device: Device
    room: Room

    def check(self, device: Device) -> None:  # noqa: B027
        """Raise AllocatorError if this allocator cannot work on the device."""

    def source(self, device: Device) -> Literal["real", "model"]:
        return "real"

    def start(self, device: Device, budget_bytes: int) -> None:
        """Become this process's CUDA allocator, holding at most the budget with the context included."""
        self.check(device)
        self.device = device
        self._install()
        import torch

        self.room = device.room(budget_bytes, torch.cuda.mem_get_info()[0])
        self._open(self.room.cap_bytes)
        self._prove_active()
        self.reset_peak()

    @abstractmethod
    def _install(self) -> None:
        """Called before CUDA starts."""

    @abstractmethod
    def _open(self, cap_bytes: int) -> None:
        """Called once it has."""

    @abstractmethod
    def _prove_active(self) -> None:
        """Raise AllocatorError unless a new tensor's memory comes from this allocator, set up as asked."""

    @abstractmethod
    def stats(self) -> Stats: ...

    @abstractmethod
    def reset_peak(self) -> None: ...

    @abstractmethod
    def last_oom(self) -> Oom | None: ...


def load_backend(path: str) -> type[Allocator]:
    """`package.module.Class` to the class."""
    module, _, name = path.rpartition(".")
    try:
        backend = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise AllocatorError(f"cannot load the allocator class {path!r}: {error}") from error
    if not (isinstance(backend, type) and issubclass(backend, Allocator)):
        raise AllocatorError(f"{path} is not a subclass of alloclab.allocators.Allocator")
    return backend
