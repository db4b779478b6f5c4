"""Brings a tensor that grows with each turn of a loop, such as a KV cache, to the size that it would have later."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..values import value_store as values
from .sizes import parts_of

_MOST_COPIED = 1 << 22  # elements on the host; a larger tensor is left untouched, and so takes no RAM


def grow(tensor: Tensor, dimension: int, more: int) -> None:
    """In place, so that every holder sees it. The new part repeats the last slice, whose values are valid ones."""
    shape = list(tensor.shape)
    shape[dimension] = more
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if not tensor.numel() or (
            not tensor.is_cuda and tensor.numel() * more > _MOST_COPIED * tensor.shape[dimension]
        ):
            shape[dimension] += tensor.shape[dimension]
            grown = torch.empty(shape, dtype=tensor.dtype, device=tensor.device, pin_memory=tensor.is_pinned())
            values.forget(grown)
        else:
            grown = torch.cat([tensor, tensor.narrow(dimension, -1, 1).expand(shape)], dimension)
        tensor.set_(grown)  # type: ignore[arg-type]


def own_host_arrays(item: Any, earlier: Any) -> list[Any]:
    """Those in an item of a list that take RAM of their own: neither views, nor shared with an earlier item."""
    shared = {id(each) for each in parts_of(earlier)}
    return [each for each in parts_of(item) if id(each) not in shared and _owns_host_memory(each)]


def _owns_host_memory(part: Any) -> bool:
    if isinstance(part, Tensor):
        return part.is_cpu and part.layout == torch.strided and part.untyped_storage().nbytes() == part.nbytes
    is_an_array = type(part).__name__ == "ndarray"
    return is_an_array and (part.base is None or getattr(part.base, "nbytes", 0) == part.nbytes)


def is_plain_data(value: Any, depth: int = 0) -> bool:
    """Numbers, text, arrays and tensors without a graph, and small collections of them."""
    if isinstance(value, Tensor):
        return not value.requires_grad
    if isinstance(value, Mapping | list | tuple) and depth < 4:
        return all(is_plain_data(each, depth + 1) for each in (value.values() if isinstance(value, Mapping) else value))
    return value is None or isinstance(value, int | float | str | bytes) or type(value).__module__ == "numpy"
