"""Iterators as counters: where each stands, how much it has left, and how to move it on without its work."""

from __future__ import annotations

import collections
import gc
import inspect
import itertools
import math
import operator
import sys
from collections.abc import Iterator
from types import GeneratorType
from typing import Any

from .slots import field_of
from .whose import is_a_progress_bar, is_followed

_OVER_A_RANGE = type(iter(range(0)))
_OVER_A_SEQUENCE = ("list_iterator", "tuple_iterator", "iterator")  # the last is that of an array
_PASS_ON = (enumerate, zip, map, itertools.islice, itertools.cycle, itertools.repeat, itertools.count)
_NEXT, _STOP, _TAKEN = 1, 2, 4  # fields of islice
_DEEPEST = 12


class Cursor:
    """The place of one iterator."""

    position: int = 0  # only its changes mean anything
    left: float = math.inf
    rows: Any = None  # the sequence that it goes through, in which `position` is then the index

    def advance(self, count: int) -> None:
        raise NotImplementedError

    def items_to_skip(self) -> int:
        """Asked before a leap: how many items it can skip, until one that must be seen. Negative for any number."""
        return -1

    def give_up(self) -> bool:
        """Asked if nothing shows where a loop ends. Returns whether it will now end soon."""
        return False


class _Consumed(Cursor):
    def __init__(self, iterator: Any) -> None:
        self._iterator: Any = iterator
        self.left = operator.length_hint(iterator)
        self.position = -self.left
        if type(iterator) is not _OVER_A_RANGE and self.left:
            self.rows = iterator.__reduce__()[1][0]
            self.position += len(self.rows)

    def advance(self, count: int) -> None:
        if self.rows is None and self.left:  # a range may be too long to consume
            _, _, done = self._iterator.__reduce__()
            self._iterator.__setstate__((done or 0) + count)
        else:
            collections.deque(itertools.islice(self._iterator, count), maxlen=0)


class _Counted(Cursor):
    def __init__(self, iterator: Any) -> None:
        is_slice = type(iterator) is itertools.islice
        self._fields = [field_of(iterator, each) for each in ((_NEXT, _TAKEN) if is_slice else (0,))]
        self.position = self._fields[0].value
        if is_slice and (stop := field_of(iterator, _STOP).value) >= 0:
            self.left = stop - self.position

    def advance(self, count: int) -> None:
        for each in self._fields:
            each.value += count


def cursor_of(value: Any) -> Cursor | None:
    kind = type(value)
    if kind is _OVER_A_RANGE or (kind.__name__ in _OVER_A_SEQUENCE and kind.__module__ == "builtins"):
        return _Consumed(value)
    if kind is enumerate or kind is itertools.islice or (kind is itertools.count and _counts_by_one(value)):
        return _Counted(value)
    if kind.__module__ == "torch.utils.data.dataloader":
        return getattr(value, "alloclab_epoch", None)
    return None


def _counts_by_one(count: Any) -> bool:
    return field_of(count, 0).value != sys.maxsize


def inner_iterators(value: Any) -> list[Any]:
    """Those that it draws from, if it is a generator or one of Python's own wrappers."""
    if type(value) is GeneratorType:
        holder = value if sys.version_info >= (3, 11) else value.gi_frame
    elif type(value) in _PASS_ON:
        holder = value
    else:
        return []
    held = gc.get_referents(holder)
    if type(value) in (zip, map):
        held = [each for group in held if type(group) is tuple for each in group]
    return [each for each in held if hasattr(type(each), "__next__")]


def _tree(iterator: Any, depth: int = 0) -> Iterator[Any]:
    yield iterator
    for each in inner_iterators(iterator) if depth < _DEEPEST else ():
        yield from _tree(each, depth + 1)


def is_opaque(iterator: Any) -> bool:
    """Whether it draws from something that cannot be moved on or looked into, such as a file."""
    return not all(map(_is_known, _tree(iterator)))


def has_begun(iterator: Any) -> bool:
    """One that is made for a single `next`, as in `next(model.parameters())`, feeds no loop."""
    if type(iterator) is GeneratorType:
        return inspect.getgeneratorstate(iterator) != inspect.GEN_CREATED
    return type(iterator).__module__ != "builtins" or type(iterator) in _PASS_ON


def _is_known(iterator: Any) -> bool:
    kind = type(iterator)
    if kind is GeneratorType:
        if not (frame := iterator.gi_frame):
            return True
        return is_a_progress_bar(frame.f_globals) or is_followed(frame.f_code.co_filename, frame.f_globals)
    if (code := getattr(getattr(kind, "__next__", None), "__code__", None)) and not cursor_of(iterator):
        return is_followed(code.co_filename, kind.__next__.__globals__)
    return cursor_of(iterator) is not None or (kind in _PASS_ON and kind is not itertools.count)


def items_left(iterator: Any) -> float:
    """As far as its own sources show. A generator may start them again, so it counts as endless."""
    if type(iterator) is GeneratorType or type(iterator) is itertools.cycle:
        return math.inf
    own = cursor.left if (cursor := cursor_of(iterator)) else math.inf
    return min([own, *map(items_left, inner_iterators(iterator))])
