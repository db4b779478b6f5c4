"""Pinned host memory of exact size. `pin_memory=True` rounds up to a power of two, which can double the KV store."""

from __future__ import annotations

import ctypes
import math
import mmap
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_MAP_NORESERVE = 0x4000  # pages are claimed when pinned or written, not when mapped

_unpinned: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


def host_rows(owner: object, sizes_bytes: Sequence[int], device: torch.device) -> list[Tensor]:
    """Rows of uninitialised bytes, for copies to and from `device`. They stay pinned while `owner` lives.

    Hosts cap a pin, or all pins together. So each row is pinned apart, and those that the host refuses stay unpinned,
    with a warning.
    """
    if device.type != "cuda" or not any(sizes_bytes):
        return [torch.empty(size, dtype=torch.uint8, device="cpu") for size in sizes_bytes]
    strides = [math.ceil(size / mmap.PAGESIZE) * mmap.PAGESIZE for size in sizes_bytes]  # two pins cannot share a page
    pages = mmap.mmap(-1, sum(strides), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    padded = torch.frombuffer(pages, dtype=torch.uint8).split(strides)
    rows = [row[:size] for row, size in zip(padded, sizes_bytes, strict=True)]
    pinned = _pin([row for row in rows if len(row)])
    weakref.finalize(owner, _unpin, pinned, device).atexit = False
    if refused := sum(sizes_bytes) - sum(map(len, pinned)):
        _unpinned[owner] = unpinned_bytes(owner) + refused
        warnings.warn(f"could not pin {refused / 2**30:.2f} GiB of host memory; its copies are slower", stacklevel=2)
    return rows


def unpinned_bytes(owner: object) -> int:
    """How much of the owner's host tensors the host refused to pin."""
    return _unpinned.get(owner, 0)


def _pin(rows: Sequence[Tensor]) -> Sequence[Tensor]:
    """Returns the rows that are pinned."""
    cudart: Any = torch.cuda.cudart()
    for count, row in enumerate(rows):
        if int(cudart.cudaHostRegister(row.data_ptr(), row.nbytes, 0)):
            ctypes.CDLL(None).cudaGetLastError()  # or PyTorch would blame its next kernel for it
            if count:  # PyTorch must still be able to pin its own small buffers
                cudart.cudaHostUnregister(rows[count - 1].data_ptr())
            return rows[: max(count - 1, 0)]
    return rows


def _unpin(rows: Sequence[Tensor], device: torch.device) -> None:
    torch.cuda.synchronize(device)
    cudart: Any = torch.cuda.cudart()
    for row in rows:
        cudart.cudaHostUnregister(row.data_ptr())
