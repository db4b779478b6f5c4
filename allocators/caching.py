"""PyTorch's own caching allocator."""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal

from ..devices.device import whole_pages
from ..devices.patching import Original, patch, wrap
from ..devices.torch_names import current
from .core import core
from .interface import Allocator, AllocatorError, Functions, Oom, Stats

# Releases differ in which of the first two they read.
SETTINGS_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NO_CUDA_MEMORY_CACHING")


def set_torch_options(options: str) -> None:
    """Replace whatever allocator settings were inherited."""
    for inherited in SETTINGS_VARIABLES:
        os.environ.pop(inherited, None)
    if options:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = options
    if (torch := sys.modules.get("torch")) is not None:
        if torch.cuda.is_initialized():
            raise AllocatorError("CUDA has already started: an allocator must be installed before the first CUDA call")
        current("torch._C:_accelerator_setAllocatorSettings")(options)


@contextmanager
def without_importing_inductor() -> Iterator[None]:
    """A snapshot with stacks asks torch for its compiler, only to name compiled frames. That import takes seconds."""
    names = vars(sys.modules["torch"])
    absent = object()
    names.setdefault("_inductor", absent)
    try:
        yield
    finally:
        if names["_inductor"] is absent:
            del names["_inductor"]


def _foreign_owner(segment: dict[str, Any], stream: int) -> Literal["another stream", "a private pool"] | None:
    if any(segment["segment_pool_id"]):
        return "a private pool"
    return "another stream" if segment["stream"] != stream else None


@dataclass
class Caching(Allocator):
    """The fields are options of PYTORCH_CUDA_ALLOC_CONF; None leaves PyTorch's default."""

    name = "caching"
    needs_torch = torch_keeps_books = gives_memory_back = restores_layout = True
    takes_whole_cap = False
    expandable_segments: ClassVar[bool] = False

    max_split_size_mb: int | None = None
    max_non_split_rounding_mb: int | None = None
    garbage_collection_threshold: float | None = None
    roundup_power2_divisions: int | str | None = None

    def __post_init__(self) -> None:
        for key in ("max_split_size_mb", "max_non_split_rounding_mb"):
            if (value := getattr(self, key)) is not None and (type(value) is not int or not 20 < value < 1 << 30):
                raise ValueError(f"{key} must be a whole number of MiB above 20, not {value!r}")
        value = self.garbage_collection_threshold
        if value is not None and (type(value) is not float or not 0 < value < 1):
            raise ValueError(f"garbage_collection_threshold must be above 0 and below 1, not {value!r}")
        value, count = self.roundup_power2_divisions, r"(0|1|2|4|8|16|32|64|128|256|512|1024)"
        if value is not None and not re.fullmatch(rf"{count}|\[((\d+|>):{count},)*(\d+|>):{count}\]", str(value)):
            raise ValueError(
                f"roundup_power2_divisions must be a power of two up to 1024, or a quoted table such as "
                f"'[256:1,1024:4,>:8]', not {value!r}"
            )
        self._oom: Oom | None = None
        self._fraction = self._budget_fraction = 1.0
        self._may_move = False  # to the card of the program's first tensor

    def torch_options(self) -> str:
        chosen = {field.name: getattr(self, field.name) for field in fields(self)}
        chosen["expandable_segments"] = self.expandable_segments
        return ",".join(f"{key}:{value}" for key, value in chosen.items() if value is not None)

    def details(self) -> dict[str, Any]:
        if self.garbage_collection_threshold is None or self._fraction == 1:
            return {}
        return {"memory_fraction": math.floor(self._fraction * 10**4) / 10**4}

    def _install(self) -> None:
        set_torch_options(self.torch_options())

    def _overshoot_bytes(self) -> int:
        """How far past its limit PyTorch can go."""
        return 0

    def _open(self, cap_bytes: int) -> None:
        self._hook()
        self._limit(cap_bytes)
        for name in ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"):  # or our own peak would be lost
            patch(f"torch._C:{name}", lambda card: self.on_card(card).reset_recent_peak())

    def _open_among_cards(self, budget_bytes: int) -> None:
        """A cap makes a context on a real card, so there each gets one only once the program has chosen it."""
        import torch

        self._open_on_current_card(budget_bytes)
        self._may_move = True
        for card in range(torch._C._cuda_getDeviceCount()) if self.device.kind == "virtual" else ():
            self.on_card(card)

        @wrap("torch._C:_cuda_setDevice", "torch._C:_accelerator_setDeviceIndex")
        def set_and_follow(set_device: Original, index: int) -> None:
            set_device(index)
            if index >= 0:
                self.on_card(index)

    def _start_afresh_on(self, card: int) -> None:
        super()._start_afresh_on(card)
        self._oom, self._may_move = None, False
        self._fraction = self._budget_fraction = 1.0
        if self.room.cap_bytes < self.room.card_bytes:
            self._limit_to(self.room.cap_bytes, self.device.total_bytes)

    def card(self) -> int:
        """PyTorch tells no one of a first tensor, so until there is one this looks for it."""
        if self._may_move:
            native = sys.modules["torch"]._C
            reached = filter(native._cuda_hasPrimaryContext, range(native._cuda_getDeviceCount()))
            if used := [card for card in reached if self._stats_of(card).peak_live_bytes]:
                self._may_move = False
                self._move_to(used[0])
        return self._card

    def _cap_card(self, fraction: float) -> None:
        self._fraction = fraction
        with sys.modules["torch"].cuda.device(self._card):  # or PyTorch would leave that card current
            self._set_fraction(fraction, self._card)

    def _attach(self) -> Functions:
        self._install()
        self._hook()
        self._prove_active()
        return Functions(core().torch_caching_allocate, core().torch_caching_deallocate)

    def reopen(self, cap_bytes: int) -> None:
        self.empty_cache()
        self._limit(cap_bytes)
        self.reset_peak()
        self._oom = None

    def empty_cache(self) -> None:
        sys.modules["torch"].cuda.empty_cache()

    def follow_fraction(self, fraction: float) -> bool:
        self._cap_card(min(fraction, self._budget_fraction))
        self.room = self._room_within(fraction)
        return True

    def _hook(self) -> None:
        import torch

        torch.cuda.init()
        native: Any = torch._C
        self._watch_for_oom()
        # Kept, because a program's own calls to these come to us first.
        self._reset_torch_peak, self._set_fraction = native._cuda_resetPeakMemoryStats, native._cuda_setMemoryFraction

    def _watch_for_oom(self) -> None:
        sys.modules["torch"]._C._cuda_attach_out_of_memory_observer(self._observe_oom)

    def _limit(self, cap_bytes: int) -> None:
        free_bytes, total_bytes = sys.modules["torch"].cuda.mem_get_info()
        self._limit_to(None if cap_bytes >= whole_pages(free_bytes) else cap_bytes, total_bytes)

    def _limit_to(self, cap_bytes: int | None, total_bytes: int) -> None:
        """None if the card itself is the cap."""
        self._budget_fraction = 1.0
        if cap_bytes is not None:  # with half a byte more, since PyTorch rounds down
            self._budget_fraction = (max(cap_bytes - self._overshoot_bytes(), 0) + 0.5) / total_bytes
        self._cap_card(self._budget_fraction)

    def _observe_oom(self, card: int, requested_bytes: int, *_: int) -> None:
        import torch

        largest, owner = 0, None
        with without_importing_inductor():
            segments = [each for each in torch.cuda.memory_snapshot() if each["device"] == card]
        for segment in segments:
            size = max((block["size"] for block in segment["blocks"] if block["state"] == "inactive"), default=0)
            if size > largest:
                largest, owner = size, _foreign_owner(segment, torch.cuda.current_stream().cuda_stream)
        stats = self._stats_of(card)
        owner = owner if largest >= requested_bytes else None
        self.card()  # which may be that one by now
        self.on_card(card)._oom = Oom(requested_bytes, stats.live_bytes, stats.reserved_bytes, largest, owner)

    def _prove_active(self) -> None:
        import torch

        if (backend := torch.cuda.get_allocator_backend()) != "native":
            raise AllocatorError(f"{self.name} is not the active allocator: PyTorch reports {backend!r}")
        if core().overlay_is_on():
            raise AllocatorError(f"{self.name} is not the active allocator: one of alloclab's is behind it")
        probe = torch.empty(1, dtype=torch.uint8, device="cuda")
        snapshot: Any = torch.cuda.memory._snapshot()
        active = [segment["is_expandable"] for segment in snapshot["segments"]]
        if active != [self.expandable_segments]:
            raise AllocatorError(f"{self.name} is not the active allocator: its segments are expandable={active}")
        if (split := self.max_split_size_mb) and snapshot["allocator_settings"]["max_split_size"] != split << 20:
            raise AllocatorError("PyTorch ignored max_split_size_mb")
        del probe
        torch._C._cuda_emptyCache()
        torch._C._cuda_resetAccumulatedMemoryStats(self._card)

    def recent_stats(self) -> Stats:
        return self._stats_of(self.card())

    def _stats_of(self, card: int) -> Stats:
        import torch

        stats = torch._C._cuda_memoryStats(card)  # the public call answers nothing while CUDA is still starting
        live, reserved = stats["requested_bytes"]["all"], stats["reserved_bytes"]["all"]
        allocations = stats["allocation"]["all"]["allocated"]
        return Stats(live["current"], live["peak"], reserved["current"], reserved["peak"], allocations)

    def _reset_counted_peak(self) -> None:
        self._reset_torch_peak(self._card)

    def last_oom(self) -> Oom | None:
        return self._oom
