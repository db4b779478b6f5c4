"""CuPy's arrays through the same wrapper as torch's tensors: one pool, one cap, one trace."""

from __future__ import annotations

import importlib
import importlib.util
from typing import Any

from ..devices import Device
from .core import core
from .interface import Allocator, AllocatorError
from .pluggable import Pluggable


def check_cupy(allocator: Allocator, device: Device) -> None:
    if device.kind != "cuda":
        raise AllocatorError(
            "CuPy needs a real GPU: it links the CUDA runtime statically and cannot see the virtual one"
        )
    if not isinstance(allocator, Pluggable):
        raise AllocatorError(
            f"CuPy cannot draw from {allocator.name}, so it would escape the cap: use remap, rmm or arena"
        )
    if importlib.util.find_spec("cupy") is None:
        raise AllocatorError("CuPy is not installed: pip install cupy-cuda13x, or cupy-cuda12x")


class _Block:
    """Lives as long as any array that uses its memory. It keeps its stream alive too, to be freed on."""

    def __init__(self, pointer: int, size: int, card: int, stream: Any) -> None:
        self._deallocate, self._block, self._stream = core().wrapper_deallocate, (pointer, size, card), stream

    def __del__(self) -> None:
        self._deallocate(*self._block, self._stream.ptr)


def share_with_cupy(allocator: Allocator) -> None:
    cuda: Any = importlib.import_module("cupy.cuda")

    def allocate(size: int) -> Any:
        if not size:
            return cuda.MemoryPointer(cuda.Memory(0), 0)
        stream, device = cuda.get_current_stream(), cuda.runtime.getDevice()
        if not (pointer := core().wrapper_try_allocate(size, device, stream.ptr)):
            raise cuda.memory.OutOfMemoryError(size, allocator.stats().live_bytes, allocator.room.cap_bytes)
        return cuda.MemoryPointer(cuda.UnownedMemory(pointer, size, _Block(pointer, size, device, stream), device), 0)

    cuda.set_allocator(allocate)
