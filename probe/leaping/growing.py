"""Brings what grows with each turn of a loop, such as a KV cache, to the size that it would have later."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..values import value_store as values
from .sizes import elements_in, parts_of
from .whose import is_followed_class

_MOST_COPIED = 1 << 22  # elements on the host; a larger tensor is left untouched, and so takes no RAM
_PARTS_LOOKED_AT = 32  # of a dict's last value, which may be a whole dataset
_LEAST_ELEMENTS = 256  # of each value, in a dict that is made longer. One of smaller values may be a cache of a few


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


def collects_outputs(entries: dict[Any, Any]) -> bool:
    last = next(reversed(entries.values()), None)
    if not is_plain_data(last, most_parts=_PARTS_LOOKED_AT):
        return False
    return elements_in(list(itertools.islice(parts_of(last), _PARTS_LOOKED_AT))) >= _LEAST_ELEMENTS


def add_entries(entries: dict[Any, Any], count: int) -> None:
    """They repeat the last value, under keys that go on from the last one."""
    last, before = itertools.islice(reversed(entries), 2)
    for number in range(1, count + 1):
        if type(last) is type(before) is int:
            key: Any = last + number * (last - before)
        else:
            key = f"{last}{number}" if isinstance(last, str) else (last, number)
        entries.setdefault(key, entries[last])


def own_host_parts(item: Any, earlier: Any) -> list[tuple[int, Any]]:
    """The parts of an item that take RAM of their own, each after its size: neither views, nor shared with an earlier
    item."""
    shared = {id(each) for each in _parts(earlier)}
    return [(size, each) for each in _parts(item) if id(each) not in shared and (size := _host_bytes(each))]


def _parts(item: Any) -> list[Any]:
    is_an_object = is_followed_class(type(item)) and hasattr(item, "__dict__")
    return list(parts_of(vars(item) if is_an_object else item))


def _host_bytes(part: Any) -> int:
    if isinstance(part, Tensor):
        is_own = part.is_cpu and part.layout == torch.strided and part.untyped_storage().nbytes() == part.nbytes
        return part.nbytes if is_own else 0
    if type(part).__name__ == "ndarray":
        return part.nbytes if part.base is None or getattr(part.base, "nbytes", 0) == part.nbytes else 0
    numbers_bytes = len(part) * sys.getsizeof(part[0]) if type(part) is list and type(part[0]) is float else 0
    return sys.getsizeof(part) + numbers_bytes


def is_plain_data(value: Any, depth: int = 0, *, most_parts: int | None = None) -> bool:
    """Numbers, text, arrays and tensors without a graph, and small collections of them."""
    if isinstance(value, Tensor):
        return not value.requires_grad
    if isinstance(value, Mapping | list | tuple) and depth < 4:
        parts = itertools.islice(value.values() if isinstance(value, Mapping) else value, most_parts)
        return all(is_plain_data(each, depth + 1, most_parts=most_parts) for each in parts)
    return value is None or isinstance(value, int | float | str | bytes) or type(value).__module__ == "numpy"
