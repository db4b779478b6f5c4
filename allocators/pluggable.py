"""The base of every allocator that is a pair of C functions, which the native wrapper puts behind PyTorch's own."""

from __future__ import annotations

import ctypes
import re
import sys
import threading
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

from ..devices.device import whole_pages
from ..devices.patching import Original, wrap
from ..devices.torch_names import current
from .caching import set_torch_options
from .core import WrapperStats, address_of, choosing, core
from .interface import Allocator, AllocatorError, Functions, Oom, Stats
from .snapshots import Snapshots

_Opener = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(ctypes.c_char), ctypes.c_size_t)
_PROOF_BYTES = 77


class Pluggable(Allocator):
    needs_torch = False
    keeps_own_peak: ClassVar[bool] = False  # of reserved memory, in `recent_stats`. That saves a Python call a request
    serves_several_cards: ClassVar[bool] = False  # a copy of the instance can open a pool of its own on another card
    is_serving = False  # it has opened and proven itself
    has_refused_a_card = False
    _tells_reserved: ClassVar[bool] = False  # to the wrapper, whenever it changes, so that Python is never asked
    _functions: Functions | None = None
    _opened_bytes = 0  # the cap that the pool was opened with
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

        if (backend := torch.cuda.get_allocator_backend()) != "native":
            raise AllocatorError(f"{self.name} needs PyTorch's own allocator in front of it, and that is now {backend}")
        if core().overlay_is_on():
            raise AllocatorError(f"{self.name} cannot be installed: another of alloclab's allocators already is")
        self._require(core().overlay_switch_on(self.name.encode()))
        self._set_fraction = current("torch._C:_cuda_setMemoryFraction")
        self._snapshots = Snapshots(self)

    def follow_the_programs_settings(self) -> None:
        super().follow_the_programs_settings()

        @wrap("torch._C:_accelerator_setAllocatorSettings")
        def keep_segments_fixed(apply: Original, settings: str) -> None:
            """Expandable segments would take their memory from the driver, and not from the backend."""
            apply(re.sub(r"expandable_segments\s*:\s*True", "expandable_segments:False", settings))

    def _require(self, problem: bytes | None) -> None:
        if problem:
            version = sys.modules["torch"].__version__
            cure = "Use caching or expandable"
            raise AllocatorError(f"{self.name} cannot work with torch {version}: {problem.decode()}. {cure}")

    def _open_among_cards(self, budget_bytes: int) -> None:
        sys.modules["torch"].cuda.init()
        self.open_at_first_request(lambda each: each.measure_current_card(budget_bytes))
        self.room = self.room_for(budget_bytes, self.device.total_bytes)

    def _start_afresh_on(self, card: int) -> None:
        super()._start_afresh_on(card)
        self._functions, self._fraction, self.is_serving = None, None, False

    def open_at_first_request(
        self, measure: Callable[[Pluggable], None], failed: Callable[[str], None] | None = None
    ) -> None:
        """Touches no card until a request names it. Otherwise every rank, and its launcher, would fill the first card.

        `measure` sets an allocator's `room` for the card that is then current. `failed` is told why one cannot start.
        """
        first_come = threading.RLock()  # the proof's own request comes back here

        def open_for(card: int, problem: Any, room: int) -> None:
            with first_come:
                try:
                    self._open_for(card, measure)
                except BaseException as error:  # the request raises it, since no exception can leave a callback
                    self.on_card(card).close()
                    text = str(error) or repr(error)
                    if failed:
                        failed(text)
                    data = text.encode()[: room - 1] + b"\0"
                    ctypes.memmove(problem, data, len(data))

        self._opener = _Opener(open_for)  # kept, since Python callbacks die with their object
        core().overlay_open_at_first_request(address_of(self._opener))

    def _open_for(self, card: int, measure: Callable[[Pluggable], None]) -> None:
        if not self._functions:
            self._move_to(card)
        if (served := self.on_card(card))._functions:
            return
        if served is not self and not self.serves_several_cards:
            self.has_refused_a_card = True
            raise AllocatorError(f"{self.name} serves one card, cuda:{self._card}, and cuda:{card} is wanted too")
        with sys.modules["torch"].cuda.device(card), choosing(card) as native:
            measure(served)
            served._open_and_prove()
            native.overlay_has_opened()
        for each in (self, *self._copies.values()):
            if each is not served and each._functions:
                each._share_with_peers()

    def _share_with_peers(self) -> None:
        """Another card is now in use, whose kernels may read this one's memory."""

    def _open_and_prove(self) -> None:
        if not core().overlay_is_on():
            raise AllocatorError(f"{self.name} is not the active allocator: the program has installed another")
        self._use_current_card()
        with choosing(self._card) as native:
            self._require(native.overlay_prove())
            self._snapshots.forget_proof()
            super()._open_and_prove()
        self.is_serving = True
        self._tell_torch_the_cap(None)
        if self._fraction is not None:
            self.follow_fraction(self._fraction)

    def _use_current_card(self) -> None:
        if problem := core().wrapper_use_current_card():
            raise AllocatorError(f"{self.name} cannot use the card: {problem.decode()}")

    def _open(self, cap_bytes: int) -> None:
        self._use_current_card()
        self._opened_bytes = cap_bytes = whole_pages(cap_bytes)
        self._functions = functions = self.open_pool(cap_bytes)  # kept, since Python callbacks die with their object
        addresses = map(address_of, (functions.allocate, functions.deallocate, functions.largest_free))
        core().wrapper_open(*addresses, cap_bytes)
        core().wrapper_can_shrink(address_of(functions.empty_cache), address_of(functions.limit))
        self._note_reserved()
        if not self._tells_reserved:
            self._teller = ctypes.CFUNCTYPE(None)(self._note_reserved)
            core().wrapper_ask_for_reserved(address_of(self._teller), not (self.takes_whole_cap or self.keeps_own_peak))

    def _note_reserved(self) -> None:
        with choosing(self._card) as native:
            native.wrapper_note_reserved(self.reserved_bytes())

    def _tell_torch_the_cap(self, fraction: float | None) -> None:
        """For its message about an OOM, and for a program that asks for its fraction."""
        fractions = [] if fraction is None else [fraction]
        if self._budget_cap_bytes < self.room.card_bytes:
            fractions.append(self._budget_cap_bytes / self.device.total_bytes)
        if fractions:
            self._set_fraction(min(fractions), self._card)

    def _attach(self) -> Functions:
        return Functions(core().wrapper_try_allocate, core().wrapper_deallocate)

    def close(self) -> None:
        if self._functions:
            with choosing(self._card) as native:
                native.wrapper_close()
                self.close_pool()
            self._functions = None

    def reopen(self, cap_bytes: int) -> None:
        self.close()
        with choosing(self._card):
            self._open(cap_bytes)
        self.reset_peak()

    def empty_cache(self) -> None:
        with choosing(self._card) as native:
            native.wrapper_empty_cache()

    def can_give_up_room(self) -> bool:
        """A pool cannot be resized under its tensors."""
        return not self._functions or bool(self._functions.limit) or not self.stats().peak_live_bytes

    def follow_fraction(self, fraction: float) -> bool:
        room = self._room_within(fraction)
        if not self._functions:
            self.room, self._fraction = room, fraction
            return True
        cap_bytes = whole_pages(room.cap_bytes)
        is_unused = not self.stats().peak_live_bytes
        if is_unused and cap_bytes != self._opened_bytes and not self._functions.limit:
            with sys.modules["torch"].cuda.device(self._card):
                self.reopen(cap_bytes)
        if cap_bytes > self._opened_bytes:
            return False
        self.room = room
        with choosing(self._card) as native:
            native.wrapper_limit(cap_bytes)
        self._tell_torch_the_cap(fraction)
        return True

    def _prove_active(self) -> None:
        """With a storage, which no dispatch mode of the program's sees."""
        import torch

        def figures() -> list[int]:
            stats = torch._C._cuda_memoryStats(self._card)
            in_torch = [stats[name]["all"]["current"] for name in ("allocated_bytes", "requested_bytes")]
            return [self.stats().live_bytes, *in_torch]

        before, probe = figures(), torch.UntypedStorage(_PROOF_BYTES, device=torch.device("cuda", self._card))
        live, *in_torch = (after - earlier for after, earlier in zip(figures(), before, strict=True))
        del probe
        if live != _PROOF_BYTES:
            raise AllocatorError(f"{self.name} is not the active allocator: a new tensor did not come from it")
        if in_torch != [_PROOF_BYTES] * 2 or figures() != before:
            self._require(b"its statistics do not show a new tensor")
        core().overlay_forget_requests()

    def _wrapper_stats(self) -> WrapperStats:
        stats = WrapperStats()
        with choosing(self._card) as native:
            native.wrapper_read_stats(ctypes.byref(stats))
        return stats

    def has_refused_to_share(self) -> bool:
        return self._wrapper_stats().refused_shares > 0

    def has_passed_its_cap(self) -> bool:
        """A MemPool with an allocator of its own takes memory beside that of a backend which cannot make room."""
        stats = self._wrapper_stats()
        is_fixed = self._functions is not None and not self._functions.limit
        return is_fixed and stats.peak_foreign_bytes > 0 and stats.peak_reserved_bytes > self.room.cap_bytes

    def recent_stats(self) -> Stats:
        if self._functions and not self._tells_reserved:
            self._note_reserved()
        stats = self._wrapper_stats()
        reserved = stats.reserved_bytes, stats.peak_reserved_bytes
        return Stats(stats.live_bytes, stats.peak_live_bytes, *reserved, stats.allocations)

    def _reset_counted_peak(self) -> None:
        with choosing(self._card) as native:
            native.wrapper_reset_peak()

    def last_oom(self) -> Oom | None:
        native = self._wrapper_stats()
        if not native.ooms:
            return None
        largest = native.oom_largest_free_bytes if self._functions and self._functions.largest_free else None
        return Oom(native.oom_requested_bytes, native.oom_live_bytes, native.oom_reserved_bytes, largest)
