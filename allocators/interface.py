"""What every allocator offers."""

from __future__ import annotations

import copy
import importlib
import os
import sys
import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import Any, ClassVar, Literal

from ..devices import Device, nccl
from ..devices.device import MOST_VIRTUAL_BYTES, Room
from ..devices.patching import Original, wrap
from ..devices.torch_names import MEASURING, require
from .figures import Oom, Stats


class AllocatorError(RuntimeError):
    """The allocator cannot be used here, or is not the one that is active."""


@dataclass(frozen=True)
class Functions:
    """ctypes functions with the signatures in native/api.h."""

    allocate: Any
    deallocate: Any
    largest_free: Any = None
    empty_cache: Any = None
    limit: Any = None


class Allocator(ABC):
    """A backend is a dataclass whose fields are its options, checked in `__post_init__` by raising ValueError.

    Its module must import without torch, so that options can be checked before a trial starts.

    An instance serves one card: that of the program's first tensor. It makes a copy of itself for each other card.
    """

    name: ClassVar[str]
    needs_torch: ClassVar[bool]  # even to replay a trace
    torch_keeps_books: ClassVar[bool] = False  # PyTorch's own code places every block, and so has the trace
    takes_whole_cap: ClassVar[bool] = True  # as a pool does at its start, so it needs a cap that is finite
    gives_memory_back: ClassVar[bool] = False  # on empty_cache
    restores_layout: ClassVar[bool] = False  # a replay can start from a recording's segments
    records_events: ClassVar[bool] = True
    device: Device
    room: Room
    nccl_bytes = 0  # counted with the context
    usual_fraction = 1.0  # that the program's own settings give each further card
    _card = 0
    _budget_bytes: int | None = None
    _copies: dict[int, Any]  # by their cards
    _budget_cap_bytes = MOST_VIRTUAL_BYTES  # which no fraction lifts
    _earlier_peaks = 0, 0

    def check(self, device: Device) -> None:  # noqa: B027
        """Raise AllocatorError if this allocator cannot work on the device."""

    def source(self, device: Device) -> Literal["real", "model"]:
        return "real"

    def details(self) -> dict[str, Any]:
        """Figures of this backend's own, as fields of a result."""
        return {}

    def start(self, device: Device, budget_bytes: int) -> None:
        """Become this process's CUDA allocator, holding at most the budget with the context included."""
        self.prepare(device)
        self.open(device, budget_bytes)
        self.follow_the_programs_settings()

    def prepare(self, device: Device) -> None:
        """The half of `start` that must come before CUDA starts."""
        self.check(device)
        self.device, self._copies = device, {}
        self._install()

    def open(self, device: Device, budget_bytes: int) -> None:
        """The half of `start` that needs CUDA, and starts it if nothing has."""
        import torch

        require(MEASURING)
        self.device, self._budget_bytes, self._copies = device, budget_bytes, {}
        if torch._C._cuda_getDeviceCount() > 1:
            self._open_among_cards(budget_bytes)
        else:
            self._open_on_current_card(budget_bytes)

    def follow_the_programs_settings(self) -> None:
        """A trial of a job does not call this, since there its keys may override them."""

        @wrap("torch._C:_cuda_setMemoryFraction")
        def set_and_follow(set_fraction: Original, fraction: float, card: int) -> None:
            set_fraction(fraction, card)
            if not self.on_card(card).follow_fraction(fraction):
                warnings.warn(f"{self.name} already holds tensors, so its memory fraction cannot rise", stacklevel=4)

    def _open_on_current_card(self, budget_bytes: int) -> None:
        self.measure_current_card(budget_bytes)
        self._open_and_prove()

    def _open_and_prove(self) -> None:
        self._open(self.room.cap_bytes)
        self._prove_active()
        self.reset_peak()

    def _open_among_cards(self, budget_bytes: int) -> None:
        """The program may yet choose another card than the current one, as each rank under torchrun does."""
        self._open_on_current_card(budget_bytes)

    def measure_current_card(self, budget_bytes: int | None) -> None:
        """Without a budget the card itself is the cap, however much of it others hold now or later."""
        import torch

        self._card = torch.cuda.current_device()
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        self.room = Room(total_bytes, total_bytes) if budget_bytes is None else self.room_for(budget_bytes, free_bytes)
        self._budget_cap_bytes = self.room.cap_bytes

    def room_for(self, budget_bytes: int, free_bytes: int) -> Room:
        """A pool cannot give memory back when NCCL connects, so in a rank it leaves room for that from the start."""
        nccl_bytes = self.nccl_bytes
        if self.takes_whole_cap:
            nccl_bytes = max(nccl_bytes, nccl.first_group_bytes(self.device, *_process_group()))
        device = replace(self.device, context_bytes=self.device.context_bytes + nccl_bytes)
        return device.room(budget_bytes, free_bytes, is_pool=self.takes_whole_cap)

    def card(self) -> int:
        """The index of the card that this allocator serves: that of the program's first tensor."""
        return self._card

    def on_card(self, card: int) -> Any:
        """The allocator that serves this card, or would."""
        if card != self._card and card not in self._copies:
            self._copies[card] = other = copy.copy(self)
            other._start_afresh_on(card)
            if self.usual_fraction < 1:
                other.follow_fraction(self.usual_fraction)
        return self._copies.get(card, self)

    def cards(self) -> list[Any]:
        """This allocator, and that of each other card on which the process has a context."""
        native, first = sys.modules["torch"]._C, self.card()
        others = (card for card in range(native._cuda_getDeviceCount()) if card != first)
        return [self, *(self.on_card(card) for card in others if native._cuda_hasPrimaryContext(card))]

    def _start_afresh_on(self, card: int) -> None:
        """For a copy. It should not touch the card, which would make a context there."""
        self._card, self._earlier_peaks, self._copies = card, (0, 0), {}
        if self._budget_bytes is not None:
            self.room = self.room_for(self._budget_bytes, self.device.total_bytes)
            self._budget_cap_bytes = self.room.cap_bytes

    def _move_to(self, card: int) -> None:
        """Changes places with that card's allocator, since the program's first tensor is there."""
        if (other := self.on_card(card)) is not self:
            self._copies[self._card] = self._copies.pop(card)
            others = {name: value for name, value in vars(other).items() if name != "_copies"}
            vars(other).update({name: getattr(self, name) for name in others})
            vars(self).update(others)

    def torch_options(self) -> str:
        """The value of PYTORCH_CUDA_ALLOC_CONF that this allocator runs under."""
        return ""

    def can_give_up_room(self) -> bool:
        """Whether a lower cap would leave the difference to others."""
        return True

    def follow_fraction(self, fraction: float) -> bool:
        """Makes a program's own memory fraction the cap, within the budget. False if this allocator cannot."""
        return False

    def _room_within(self, fraction: float) -> Room:
        """PyTorch's fraction is of the whole card, and does not count the context."""
        most_bytes = min(self.room.card_bytes, self._budget_cap_bytes)
        return replace(self.room, cap_bytes=min(most_bytes, int(fraction * self.device.total_bytes)))

    def start_alone(self, device: Device) -> Functions:
        """For replay: no tensors, only these functions. Call `reopen` before using them."""
        self.check(device)
        self.device, self._copies = device, {}
        return self._attach()

    @abstractmethod
    def _attach(self) -> Functions: ...

    @abstractmethod
    def reopen(self, cap_bytes: int) -> None:
        """Start afresh under another cap. Nothing may be live."""

    def empty_cache(self) -> None:  # noqa: B027
        """Give free memory back to the device, if this allocator ever does."""

    @abstractmethod
    def _install(self) -> None:
        """Makes this PyTorch's allocator. CUDA has not started yet."""

    @abstractmethod
    def _open(self, cap_bytes: int) -> None:
        """Takes on the cap. CUDA has started."""

    @abstractmethod
    def _prove_active(self) -> None:
        """Raise AllocatorError unless a new tensor's memory comes from this allocator, set up as asked."""

    @abstractmethod
    def recent_stats(self) -> Stats:
        """With the peaks since `reset_recent_peak`, which is what a program's own calls to torch.cuda see."""

    @abstractmethod
    def _reset_counted_peak(self) -> None: ...

    def stats(self) -> Stats:
        """With the peaks since `start` or `reset_peak`, whatever the program has reset."""
        recent, (live, reserved) = self.recent_stats(), self._earlier_peaks
        return replace(
            recent,
            peak_live_bytes=max(live, recent.peak_live_bytes),
            peak_reserved_bytes=max(reserved, recent.peak_reserved_bytes),
        )

    def reset_recent_peak(self) -> None:
        stats = self.stats()
        self._earlier_peaks = stats.peak_live_bytes, stats.peak_reserved_bytes
        self._reset_counted_peak()

    def reset_peak(self) -> None:
        self._earlier_peaks = 0, 0
        self._reset_counted_peak()

    @abstractmethod
    def last_oom(self) -> Oom | None: ...


def _process_group() -> tuple[int, str]:
    """The size and backend of the one that this process has joined, or that its launcher has announced."""
    import torch.distributed as dist

    if dist.is_available() and dist.is_initialized():
        return (1, "gloo") if dist.get_backend() == "gloo" else (dist.get_world_size(), dist.get_backend())
    announced = os.environ.get("WORLD_SIZE", "")
    return int(announced) if announced.isdigit() else 1, "nccl"


def folder_of_backend(path: str) -> str:
    """The one that has its package."""
    package = importlib.import_module(path.partition(".")[0])
    return os.path.dirname(next(iter(package.__path__)) if hasattr(package, "__path__") else package.__file__ or "")


def load_backend(path: str, folder: str = "") -> type[Allocator]:
    """`package.module.Class` to the class. A plug-in may be installed beside alloclab, where a job's Python does not
    look, so its package is also sought in `folder`."""
    module, _, name = path.rpartition(".")
    package = path.partition(".")[0]
    if folder and not find_spec(package) and (spec := PathFinder.find_spec(package, [folder])) and spec.loader:
        sys.modules[package] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[package])
    try:
        backend = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise AllocatorError(f"cannot load the allocator class {path!r}: {error}") from error
    if not (isinstance(backend, type) and issubclass(backend, Allocator)):
        raise AllocatorError(f"{path} is not a subclass of alloclab.allocators.Allocator")
    return backend
