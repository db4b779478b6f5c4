"""The base of every allocator that reaches PyTorch as a pair of C functions, through the native wrapper."""

from __future__ import annotations

import ctypes
import threading
from abc import abstractmethod
from typing import Any, ClassVar, NoReturn

from ..devices.device import whole_pages
from ..devices.libraries import library_path
from ..devices.patching import patch
from .caching import set_torch_options
from .core import WrapperStats, address_of, core
from .interface import Allocator, AllocatorError, Functions, Oom, Stats

_Opener = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(ctypes.c_char), ctypes.c_size_t)


class Pluggable(Allocator):
    needs_torch = False
    keeps_own_peak: ClassVar[bool] = False  # of reserved memory, in `recent_stats`. That saves a Python call a request
    _peak_reserved_bytes = 0
    _functions: Functions | None = None
    _fraction: float | None = None  # that the program set before its card was known

    @abstractmethod
    def open_pool(self, cap_bytes: int) -> Functions:
        """Set up a pool that never takes more than the cap from the device."""

    @abstractmethod
    def close_pool(self) -> None:
        """Give everything back to the device."""

    @abstractmethod
    def reserved_bytes(self) -> int: ...

    def _install(self) -> None:
        set_torch_options("")
        import torch

        path = str(library_path("allocators"))
        plugin = torch.cuda.memory.CUDAPluggableAllocator(path, "wrapper_allocate", "wrapper_deallocate")
        hooks: Any = plugin.allocator()
        hooks.set_record_stream_fn(address_of(core().wrapper_record_stream))
        hooks.set_reset_fn(address_of(core().wrapper_empty_cache))
        hooks.set_begin_allocate_to_pool(address_of(core().wrapper_capture_begins))
        hooks.set_end_allocate_to_pool_fn(address_of(core().wrapper_capture_ends))
        torch.cuda.memory.change_current_allocator(plugin)
        patch("torch._C:_CUDAGraph.capture_begin", self._refuse_graph)

    def _refuse_graph(self, *_: object, **__: object) -> NoReturn:
        raise AllocatorError(
            f"CUDA graphs cannot work under {self.name}, which has no private pools, so a replay would write over "
            "other tensors: use caching or expandable, or do without graphs"
        )

    def _open_among_cards(self, budget_bytes: int) -> None:
        """Touches no card until the first request names one. Otherwise every rank would fill the first card."""
        import torch

        torch.cuda.init()
        if (backend := torch.cuda.get_allocator_backend()) != "pluggable":
            raise AllocatorError(f"{self.name} is not the active allocator: PyTorch reports {backend!r}")
        self.room = self.room_for(budget_bytes, self.device.total_bytes)
        first_come = threading.Lock()

        def open_for(card: int, problem: Any, room: int) -> None:
            try:
                with first_come:
                    if not self._functions:
                        self._open_on_card(card, budget_bytes)
            except Exception as error:  # the request raises it, since no exception can leave a callback
                text = str(error).encode()[: room - 1] + b"\0"
                ctypes.memmove(problem, text, len(text))

        self._opener = _Opener(open_for)  # kept, since Python callbacks die with their object
        core().wrapper_open_at_first_request(address_of(self._opener))

    def _open_on_card(self, card: int, budget_bytes: int) -> None:
        import torch

        with torch.cuda.device(card):
            self._measure_current_card(budget_bytes)
            if self._fraction is not None:
                self.room = self._room_within(self._fraction)
            self._open(whole_pages(self.room.cap_bytes))
        core().wrapper_open_at_first_request(None)

    def _open(self, cap_bytes: int) -> None:
        if problem := core().wrapper_use_current_card():
            raise AllocatorError(f"{self.name} cannot use the card: {problem.decode()}")
        self._functions = functions = self.open_pool(cap_bytes)  # kept, since Python callbacks die with their object
        self._peak_reserved_bytes = 0
        addresses = map(address_of, (functions.allocate, functions.deallocate, functions.largest_free))
        core().wrapper_open(*addresses, cap_bytes)
        core().wrapper_on_empty_cache(address_of(functions.empty_cache))
        if not (self.takes_whole_cap or self.keeps_own_peak):
            self._observer = ctypes.CFUNCTYPE(None)(self._note_reserved)
            core().wrapper_observe_allocations(address_of(self._observer))

    def _note_reserved(self) -> None:
        """Reserved memory can rise and fall between two readings of the statistics."""
        self._peak_reserved_bytes = max(self._peak_reserved_bytes, self.reserved_bytes())

    def _attach(self) -> Functions:
        return Functions(core().wrapper_try_allocate, core().wrapper_deallocate)

    def close(self) -> None:
        if self._functions:
            core().wrapper_close()
            self.close_pool()
            self._functions = None

    def reopen(self, cap_bytes: int) -> None:
        self.close()
        self._open(cap_bytes)
        self.reset_peak()

    def empty_cache(self) -> None:
        core().wrapper_empty_cache()

    def follow_fraction(self, fraction: float) -> bool:
        room = self._room_within(fraction)
        if not self._functions:
            self.room, self._fraction = room, fraction
            return True
        if room.cap_bytes == self.room.cap_bytes:
            return True
        if self.stats().peak_live_bytes:  # a pool cannot be resized under its tensors
            return False
        self.room = room
        self.reopen(whole_pages(room.cap_bytes))
        return True

    def _prove_active(self) -> None:
        import torch

        before = self.stats().live_bytes
        probe = torch.empty(1, dtype=torch.uint8, device="cuda")
        if self.stats().live_bytes != before + probe.nbytes:
            raise AllocatorError(f"{self.name} is not the active allocator: a new tensor did not come from it")

    def _wrapper_stats(self) -> WrapperStats:
        stats = WrapperStats()
        core().wrapper_read_stats(ctypes.byref(stats))
        return stats

    def has_refused_a_card(self) -> bool:
        return self._wrapper_stats().refused_cards > 0

    def recent_stats(self) -> Stats:
        native, reserved = self._wrapper_stats(), self.reserved_bytes() if self._functions else 0
        self._peak_reserved_bytes = max(self._peak_reserved_bytes, reserved)
        return Stats(native.live_bytes, native.peak_live_bytes, reserved, self._peak_reserved_bytes, native.allocations)

    def _reset_counted_peak(self) -> None:
        core().wrapper_reset_peak()
        self._peak_reserved_bytes = 0

    def last_oom(self) -> Oom | None:
        native = self._wrapper_stats()
        if not native.ooms:
            return None
        largest = native.oom_largest_free_bytes if self._functions and self._functions.largest_free else None
        return Oom(native.oom_requested_bytes, native.oom_live_bytes, self.reserved_bytes(), largest)
