"""How large a sample or a batch is, whatever holds its tensors."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

_PARTS_COMPARED, _DEEPEST = 8, 6

Shape = tuple[int, ...]
Sizes = tuple[int, ...]  # all elements, the longest of each of the last two sides, and the elements of the first parts


def parts_of(batch: Any, depth: int = 0) -> Iterator[Any]:
    """Its tensors, arrays, texts and lists of numbers."""
    is_numbers = isinstance(batch, list) and batch and isinstance(batch[0], int | float)
    if is_numbers or isinstance(batch, str) or isinstance(getattr(batch, "shape", None), tuple):
        yield batch
    elif depth < _DEEPEST:
        if isinstance(batch, Mapping | list | tuple):
            for each in batch.values() if isinstance(batch, Mapping) else batch:
                yield from parts_of(each, depth + 1)
        elif dataclasses.is_dataclass(batch) or (hasattr(batch, "to") and not callable(batch)):  # such as graphs
            yield from parts_of(getattr(batch, "__dict__", None), depth + 1)


def shapes_of(batch: Any) -> list[Shape]:
    return [(len(part),) if isinstance(part, str | list) else tuple(part.shape) for part in parts_of(batch)]


def sizes_of(batch: Any) -> Sizes:
    shapes = shapes_of(batch)
    elements = [math.prod(shape) for shape in shapes]
    sides = [max((shape[side] for shape in shapes if len(shape) >= -side), default=0) for side in (-1, -2)]
    is_a_list_of_samples = isinstance(batch, list) and len(elements) > _PARTS_COMPARED
    parts = [max(elements)] if is_a_list_of_samples else elements[:_PARTS_COMPARED]
    return sum(elements), *sides, *parts, *[0] * (_PARTS_COMPARED - len(parts))


def elements_in(batch: Any) -> int:
    return sum(map(math.prod, shapes_of(batch)))


def is_on_card(batch: Any) -> bool:
    return any(getattr(part, "is_cuda", False) for part in parts_of(batch))
