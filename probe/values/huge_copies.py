"""A huge copy to the host takes no RAM. Linux would refuse to promise it, though nothing will be written there."""

from __future__ import annotations

import mmap
from typing import Any

import torch
from torch import Tensor

from ...devices.units import GIB

_MAP_NORESERVE = 0x4000


def is_huge_copy(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if operator is not torch.ops.aten._to_copy.default or getattr(kwargs.get("device"), "type", "") != "cpu":
        return False
    return args[0].layout == torch.strided and args[0].nbytes >= GIB and not kwargs.get("non_blocking")


def copy_to_untouched_pages(source: Tensor, dtype: torch.dtype | None) -> Tensor:
    dtype = dtype or source.dtype
    pages = mmap.mmap(-1, source.numel() * dtype.itemsize, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    like = torch.empty_like(source, device="meta")
    return torch.frombuffer(pages, dtype=dtype).as_strided(like.shape, like.stride()).copy_(source)
