"""Collections that a loop looks into with a moving index: rows of data, schedules, or the layers of a model."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .numbers import key_in
from .sizes import elements_in

MOST_ROWS, _LONGEST_S = 2_000_000, 10
_FEW_VALUES, _SHORT = 16, 300


def is_table(value: Any) -> bool:
    """The rows of an array are all alike, so only one of single numbers counts, and only on the host."""
    if isinstance(value, torch.Tensor) or type(value).__module__ == "numpy":
        return getattr(value, "ndim", 0) == 1 and not getattr(value, "is_cuda", False) and len(value) <= MOST_ROWS
    is_a_sequence = hasattr(type(value), "__len__") and not hasattr(type(value), "keys")
    return is_a_sequence and not isinstance(value, str | bytes | range | torch.Size)


def numbers_in(collection: Any) -> list[float] | None:
    """Sorted, if it is a few numbers that a counter might be compared with."""
    if type(collection) is range:
        return [collection[0], collection[-1]] if len(collection) > _SHORT else sorted(collection)
    is_array = type(collection).__module__ == "numpy" and getattr(collection, "ndim", 0) == 1
    if not (is_array or isinstance(collection, list | tuple | set | frozenset | dict)) or len(collection) > _SHORT:
        return None
    if isinstance(collection, torch.Size) or key_in(next(iter(collection), None)) is None:
        return None
    return sorted({number for number in map(key_in, collection) if number is not None})


class Table:
    """What its entries are like. It does not hold the collection, which may be the job's tensors."""

    def __init__(self, collection: Any, line: str) -> None:
        self.line, self.length = line, len(collection)
        self.sizes: list[int] = []  # of its rows, if they are data that varies
        self.largest_met = 0
        self.is_drawn_from = False  # at random, so that another seed would meet other rows
        with _disable_current_modes():
            entries = _read(collection)
        self.is_read_whole = len(entries) == self.length
        self.marks: Sequence[int] = self._marks_of(entries) if entries else ()

    def _marks_of(self, entries: list[Any]) -> Sequence[int]:
        """The indices whose entries must be met."""
        if all(type(each) in (int, float, bool) for each in entries):
            return _marks_of_numbers(entries)
        sizes = [each.size for each in entries if isinstance(each, _Row)]
        if len(sizes) < len(entries):
            return range(self.length)
        if min(sizes) == max(sizes):
            return ()
        self.sizes = sizes
        return [sizes.index(max(sizes))]

    def marks_of_windows(self, start: int, width: int) -> Sequence[int]:
        """For a loop that takes `rows[start : start + width]`: the batch with the largest row, and the fullest."""
        if not self.sizes:
            return self.marks if type(self.marks) is range else ()
        starts, totals = range(start % width, len(self.sizes), width), [0, *itertools.accumulate(self.sizes)]
        fullest = max(starts, key=lambda each: totals[min(each + width, len(self.sizes))] - totals[each], default=0)
        return sorted({fullest, self.marks[0] - (self.marks[0] - start) % width})

    def meet(self, start: int, width: int = 1) -> None:
        self.largest_met = max([self.largest_met, *self.sizes[start : start + width]])

    def has_unmet_rows(self) -> bool:
        return not self.is_read_whole or self.largest_met < max(self.sizes, default=0)


class _Row:
    def __init__(self, size: int) -> None:
        self.size = size


def _read(collection: Any) -> list[Any]:
    """Numbers as they are, data as its size, and anything else as None."""
    if hasattr(collection, "tolist"):
        collection = collection.tolist()
    entries, deadline = [], time.monotonic() + _LONGEST_S
    for index in range(min(len(collection), MOST_ROWS)):
        if time.monotonic() > deadline:
            break
        if type(entry := collection[index]) not in (int, float, bool):
            is_a_name = isinstance(entry, str) and len(collection) <= _FEW_VALUES
            entry = _Row(size) if (size := elements_in(entry)) and not is_a_name else None
        entries.append(entry)
    return entries


def _marks_of_numbers(numbers: list[float]) -> list[int]:
    if len(distinct := set(numbers)) <= _FEW_VALUES:
        return sorted(map(numbers.index, distinct))
    marks = {numbers.index(max(numbers)), numbers.index(min(numbers))}
    gaps = [after - before for before, after in itertools.pairwise(numbers)]
    if min(gaps) >= 0 and type(numbers[0]) is int:  # offsets into packed data
        marks.add(gaps.index(max(gaps)))
    return sorted(marks)
