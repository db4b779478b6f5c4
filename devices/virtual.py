"""Loads the virtual GPU into this process. From then on `torch.cuda` talks to it as to a card."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_char, c_char_p, c_int, c_int32, c_size_t, c_uint64, c_void_p

from .device import Device, DeviceError
from .libraries import library_path
from .torch_build import cuda_major, torch_build, why_it_cannot_host

MOST_CARDS = 16  # that PyTorch's builds support in one machine


class _Card(ctypes.Structure):
    _fields_ = (
        ("name", c_char * 64),
        *((field, c_uint64) for field in ("total_bytes", "context_bytes", "l2_bytes")),
        *((field, c_int32) for field in ("major", "minor", "sms", "threads_per_sm", "shared_bytes_per_sm")),
        *((field, c_int32) for field in ("real_numbers", "peer_access")),
    )


class Counters(ctypes.Structure):
    """Running totals of the work issued. A view of the library's own, so always current."""

    _fields_ = (
        *((field, c_uint64) for field in ("launches", "h2d_bytes", "d2h_bytes", "unknown_calls", "mapping_calls")),
        *((field, c_uint64) for field in ("mapped_bytes", "pinned_bytes")),
    )


@functools.cache
def load_library() -> ctypes.CDLL:
    if "torch" in sys.modules:
        raise DeviceError("the virtual GPU must be loaded before torch is imported")
    if why := why_it_cannot_host(torch_build()):
        raise DeviceError(why)
    os.environ.update(
        CUDA_VISIBLE_DEVICES="0",
        TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC="0",
        TORCH_LINALG_PREFER_CUSOLVER="1",  # MAGMA does part of its work on the host, with what the card gave it
        TORCH_DISABLE_NATIVE_JIT="1",  # these operator overrides compile for, and launch on, a real driver
    )
    library = ctypes.CDLL(str(library_path(f"virtual_gpu_{cuda_major(torch_build())}")), mode=ctypes.RTLD_GLOBAL)
    ctypes.CDLL(str(library_path("virtual_nvml")))  # it asks the first about the card
    if not hasattr(ctypes.CDLL("libcuda.so.1"), "vgpu_configure"):
        raise DeviceError("the real CUDA driver is already loaded in this process; start a fresh one")
    library.vgpu_counters.restype = ctypes.POINTER(Counters)
    library.vgpu_races.restype = c_char_p
    library.vgpu_begin_operation.argtypes = (c_void_p, c_int, c_char_p)
    library.vgpu_touch.argtypes = (c_void_p, c_size_t, c_size_t, c_int)
    return library


class VirtualGPU:
    """One to a process, made before torch is imported."""

    def __init__(self, device: Device, *, real_numbers: bool = False) -> None:
        self.library = load_library()
        self.counters: Counters = self.library.vgpu_counters().contents
        self.configure(device, real_numbers=real_numbers)

    def configure(self, device: Device, *, real_numbers: bool = False) -> None:
        """PyTorch reads the card's identity once, when CUDA starts; capacity and `real_numbers` can change later."""
        card = _Card(
            f"virtual {device.name}".encode()[:63],
            *(device.total_bytes, device.context_bytes + device.others_bytes, device.l2_bytes),
            *(*device.capability, device.sms, device.threads_per_sm, device.shared_bytes_per_sm),
            *(real_numbers, device.peer_access),
        )
        self.library.vgpu_configure(ctypes.byref(card))
        self.device = device

    @property
    def cards(self) -> int:
        return self.library.vgpu_cards()

    def show_cards(self, count: int) -> bool:
        """At least this many. Returns False if it is too late: CUDA counts the cards only once."""
        if self.cards < min(count, MOST_CARDS):
            before, os.environ["CUDA_VISIBLE_DEVICES"] = (
                os.environ.get("CUDA_VISIBLE_DEVICES", "0"),
                visible_cards(count),
            )
            if self.cards < min(count, MOST_CARDS):
                os.environ["CUDA_VISIBLE_DEVICES"] = before
                return False
        return True

    def number_of(self, card: int) -> int:
        """In the machine, of which CUDA_VISIBLE_DEVICES may show only some cards."""
        return self.library.vgpu_number_of(card)

    def has_context(self, card: int) -> bool:
        return bool(self.library.vgpu_contexts() >> card & 1)

    def used_bytes(self, card: int) -> int:
        """By this process and by others."""
        free, total = c_size_t(), c_size_t()
        self.library.vgpu_memory(card, ctypes.byref(free), ctypes.byref(total))
        return total.value - free.value

    def let_others_hold(self, card: int, size_bytes: int) -> None:
        self.library.vgpu_let_others_hold(card, c_size_t(size_bytes))

    @contextmanager
    def making_no_context(self) -> Iterator[None]:
        """For calls of our own, which the program would not make."""
        before = self.library.vgpu_contexts()
        try:
            yield
        finally:
            self.library.vgpu_set_contexts(before)

    def knows_cudnn_workspaces(self) -> bool:
        """Whether the cuDNN that torch has loaded can size them without a card."""
        return bool(self.library.vgpu_knows_cudnn_workspaces())

    def take_cudnn_fallbacks(self) -> list[tuple[int, int]]:
        """Each workspace that cuDNN asked for, with the least that another of its engines would take."""
        pairs, size, least = [], c_uint64(), c_uint64()
        while self.library.vgpu_take_cudnn_fallback(ctypes.byref(size), ctypes.byref(least)):
            if least.value < size.value:
                pairs.append((size.value, least.value))
        return pairs

    @property
    def missing_card(self) -> int | None:
        """An index beyond the cards shown that the program tried to make current."""
        return self.library.vgpu_missing_card() or None


def visible_cards(count: int) -> str:
    """The value of CUDA_VISIBLE_DEVICES for a machine with this many cards."""
    return ",".join(map(str, range(min(count, MOST_CARDS))))


def with_cards(count: int) -> str:
    """The same for a launcher's ranks, who see the machine's other cards too."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    return listed if len(listed.split(",")) >= count else visible_cards(count)
