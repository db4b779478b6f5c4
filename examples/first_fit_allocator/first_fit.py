"""A third-party allocator that keeps the whole contract: this class and conf/allocator/first_fit.yaml.

    cd examples/first_fit_allocator
    PYTHONPATH=. alloclab contract --config-dir conf allocator=first_fit

It takes the lowest gap that is large enough. Real backends pass C functions; Python callbacks keep this one short.
"""

from __future__ import annotations

import bisect
import ctypes
import itertools
from ctypes import c_int, c_size_t, c_void_p
from dataclasses import dataclass

from alloclab.allocators import AllocatorError, Functions, Pluggable


@dataclass
class FirstFit(Pluggable):
    name = "first_fit"
    alignment: int = 256

    def __post_init__(self) -> None:
        if self.alignment not in (256, 512, 4096):
            raise ValueError(f"alignment must be 256, 512 or 4096, not {self.alignment!r}")

    def open_pool(self, cap_bytes: int) -> Functions:
        self._cuda, self._base, self._cap_bytes = ctypes.CDLL(None), c_void_p(), cap_bytes
        if self._cuda.cudaMalloc(ctypes.byref(self._base), c_size_t(cap_bytes)):
            raise AllocatorError("the card refused the slab")
        base = self._base.value or 0
        blocks = [(base, base), (base + cap_bytes, base + cap_bytes)]  # start and end, between two empty ones
        last_free: dict[int | None, c_void_p] = {}  # an event for each stream whose work may still touch a gap

        @ctypes.CFUNCTYPE(c_void_p, c_size_t, c_int, c_void_p)
        def allocate(size: int, _device: int, stream: int | None) -> int | None:
            for other in last_free.keys() - {stream}:
                self._cuda.cudaStreamWaitEvent(c_void_p(stream), last_free[other], 0)
            size = -(-size // self.alignment) * self.alignment
            for (_, start), (end, _) in itertools.pairwise(blocks):
                if end - start >= size:
                    bisect.insort(blocks, (start, start + size))
                    return start
            return None

        @ctypes.CFUNCTYPE(None, c_void_p, c_size_t, c_int, c_void_p)
        def deallocate(pointer: int, _size: int, _device: int, stream: int | None) -> None:
            del blocks[bisect.bisect(blocks, (pointer, pointer))]
            if stream not in last_free:
                self._cuda.cudaEventCreateWithFlags(ctypes.byref(last_free.setdefault(stream, c_void_p())), 2)
            self._cuda.cudaEventRecord(last_free[stream], c_void_p(stream))

        return Functions(allocate, deallocate)

    def close_pool(self) -> None:
        self._cuda.cudaFree(self._base)

    def reserved_bytes(self) -> int:
        return self._cap_bytes
