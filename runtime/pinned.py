"""Pinned host memory of exact size. `pin_memory=True` rounds up to a power of two, which can double the KV store."""

from __future__ import annotations

import math
import mmap
import weakref
from typing import Any

import torch
from torch import Tensor

_MAP_NORESERVE = 0x4000  # pages are claimed when pinned or written, not when mapped


def host_tensor(owner: object, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Uninitialised host memory for copies to and from `device`. It stays pinned while `owner` lives."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cuda" or size == 0:
        return torch.empty(shape, dtype=dtype)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    tensor = torch.frombuffer(pages, dtype=dtype).view(shape)
    cudart: Any = torch.cuda.cudart()
    if status := int(cudart.cudaHostRegister(tensor.data_ptr(), size, 0)):
        raise MemoryError(f"could not pin {size / 2**30:.2f} GiB of host memory (CUDA error {status})")
    weakref.finalize(owner, _unpin, tensor, device).atexit = False
    return tensor


def _unpin(tensor: Tensor, device: torch.device) -> None:
    torch.cuda.synchronize(device)
    cudart: Any = torch.cuda.cudart()
    cudart.cudaHostUnregister(tensor.data_ptr())
