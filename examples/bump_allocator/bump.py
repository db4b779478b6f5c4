"""A third-party allocator: this class and conf/allocator/bump.yaml.

    PYTHONPATH=examples/bump_allocator python run.py --config-dir examples/bump_allocator/conf allocator=bump

It hands out addresses in order and takes back only the newest. Real backends pass C functions; Python callbacks
keep this one short, and are for one thread and one stream only.
"""

from __future__ import annotations

import ctypes
from ctypes import c_int, c_size_t, c_void_p
from dataclasses import dataclass

from alloclab.allocators import AllocatorError, Functions, Pluggable


@dataclass
class Bump(Pluggable):
    name = "bump"
    alignment: int = 256

    def __post_init__(self) -> None:
        if self.alignment not in (256, 512, 4096):
            raise ValueError(f"alignment must be 256, 512 or 4096, not {self.alignment!r}")

    def open_pool(self, cap_bytes: int) -> Functions:
        self._base, self._cap_bytes = c_void_p(), cap_bytes
        if ctypes.CDLL(None).cudaMalloc(ctypes.byref(self._base), c_size_t(cap_bytes)):
            raise AllocatorError("the card refused the slab")
        stack, freed = [self._base.value or 0], set()  # each block's start, then the first free address

        @ctypes.CFUNCTYPE(c_void_p, c_size_t, c_int, c_void_p)
        def allocate(size: int, _device: int, _stream: int) -> int | None:
            end = stack[-1] + -(-size // self.alignment) * self.alignment
            if end > stack[0] + cap_bytes:
                return None
            stack.append(end)
            return stack[-2]

        @ctypes.CFUNCTYPE(None, c_void_p, c_size_t, c_int, c_void_p)
        def deallocate(pointer: int, _size: int, _device: int, _stream: int) -> None:
            freed.add(pointer)
            while len(stack) > 1 and stack[-2] in freed:
                freed.remove(stack[-2])
                stack.pop()

        return Functions(allocate, deallocate)

    def close_pool(self) -> None:
        ctypes.CDLL(None).cudaFree(self._base)

    def reserved_bytes(self) -> int:
        return self._cap_bytes
