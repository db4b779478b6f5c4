"""Reads the operands of each watched instruction, and tells the innermost loop that can leap."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from types import FrameType
from typing import Any

import torch

from ..values import value_store as values
from ..values.source_lines import is_users, shortened
from .conditions import Recurrence, Threshold
from .course import Curve
from .instructions import Watch
from .leaper import Leaper
from .loops import Loop
from .numbers import key_in, number_in
from .slots import Slots
from .tables import Table, is_table, numbers_in
from .trend import Trend

_POWERS_OF_TWO = [1 << each for each in range(40)]
_MOST_SIGHTINGS = 64  # of one place in one turn
_NEAR = 0.1  # a loss against the best so far, give or take the least improvement that counts


def line_of(frame: FrameType) -> str:
    return shortened(f"{frame.f_code.co_filename}:{frame.f_lineno}")


def is_in_users_code(frame: FrameType) -> bool:
    return is_users(frame.f_code.co_filename, frame.f_globals)


class Observer:
    def __init__(self, leaper: Leaper) -> None:
        self._leaper = leaper
        self._remainder: tuple[int, Any, Any] | None = None  # the latest: its frame, and what was divided by what
        self._keys: dict[Hashable, tuple[int, Any]] = {}  # the collection and index that each place looked up last
        self._rounded: dict[Hashable, Trend] = {}  # by place
        self.curves: dict[tuple[Loop, Hashable], Curve] = {}
        self.tables: dict[Hashable, Table] = {}
        self.on_lookup: Callable[[Table, int], bool] = lambda _table, _index: False  # whether a loader gave the index
        self.placeholder_tests: set[str] = set()  # lines that seem to ask whether a loss has improved

    def see(self, frame: FrameType, watch: Watch) -> None:
        slots, top = Slots(frame), watch.top
        if (loop := self._leaper.innermost(major=True)) is None:
            return
        if watch.kind == "truth":
            self._compare(loop, frame, watch, slots[top - 1], 0)
        elif watch.kind == "slice":
            self._subscript(loop, frame, slots[top - 3], slice(slots[top - 2], slots[top - 1]))
        elif watch.kind == "compare":
            self._compare(loop, frame, watch, slots[top - 2], slots[top - 1])
        elif watch.kind == "divide":
            self.divide(loop, frame, watch, slots[top - 2], slots[top - 1])
        elif watch.kind == "power":  # a square turns at 0
            if type(base := slots[top - 2]) in (int, float) and is_in_users_code(frame):
                self.note(loop, frame, base, Threshold, (0,), exact=False)
        elif watch.kind == "round":
            if isinstance(value := slots[top - 1], float) and math.isfinite(value):
                self._round(loop, frame, value)
        elif watch.kind == "contains":
            self.search(loop, frame, slots[top - 2], slots[top - 1], exact=True)
        else:
            self._subscript(loop, frame, slots[top - 2], slots[top - 1])

    def see_in_a_dataset(self, frame: FrameType, watch: Watch) -> None:
        """Its samples may change with the epoch. Its other tests are mostly of the data itself, or of chance."""
        if (
            watch.kind == "compare"
            and watch.symbol not in ("==", "!=")
            and (loop := self._leaper.innermost(major=True))
        ):
            left, right = Slots(frame)[watch.top - 2], Slots(frame)[watch.top - 1]
            if type(left) is type(right) is int:
                self._compare(loop, frame, watch, left, right)

    def place(self, loop: Loop, frame: FrameType) -> Hashable | None:
        """One function may serve several callers, and one caller several objects."""
        caller = frame.f_back
        site = id(frame.f_code), frame.f_lasti, caller and id(caller.f_code), caller and caller.f_lasti
        count = loop.sightings[site] = loop.sightings.get(site, 0) + 1
        return (site, count) if count <= _MOST_SIGHTINGS else None

    def note(
        self, loop: Loop, frame: FrameType, value: float, kind: type[Threshold | Recurrence], *facts: Any, exact: bool
    ) -> None:
        if (place := self.place(loop, frame)) is None:
            return
        key = place, facts if kind is Recurrence else None
        if (condition := loop.conditions.get(key)) is None:
            loop.conditions[key] = kind(line_of(frame), loop.turn, value, loop.leapt, *facts, exact=exact)
            loop.has_news = loop.has_varied = True
            return
        if isinstance(condition, Threshold):
            (condition.marks,) = facts
        if condition.see(loop.turn, value, loop.leapt, loop.began):
            loop.happened.append(condition)
        loop.has_news |= condition.is_fresh

    def _compare(self, loop: Loop, frame: FrameType, watch: Watch, left: Any, right: Any) -> None:
        remainder, self._remainder = self._remainder, None
        a, b, exact = number_in(left), number_in(right), watch.symbol in ("==", "!=")
        if a is None or b is None:
            if type(left) is torch.Tensor and values.certainty_of(left) <= values.Certainty.GUESSED:
                self.placeholder_tests.add(line_of(frame))
            return
        if not exact and type(a) is type(b) is float and abs(a - b) <= _NEAR * abs(a):
            self.placeholder_tests.add(line_of(frame))
        if remainder and remainder[0] == id(frame) and (rest := remainder[1] % remainder[2]) in (a, b):
            self.note(loop, frame, remainder[1], Recurrence, remainder[2], b if rest == a else a, exact=exact)
        elif not watch.only_raises and not (exact and type(a - b) is float):
            self.note(loop, frame, a - b, Threshold, (0,), exact=exact)

    def divide(self, loop: Loop, frame: FrameType, watch: Watch, left: Any, right: Any) -> None:
        if (a := number_in(left)) is None or (modulus := number_in(right)) is None:
            return
        if watch.symbol == "//":
            self._round(loop, frame, a)
        if watch.symbol == "&" and modulus == a - 1:
            self.note(loop, frame, a, Threshold, _POWERS_OF_TWO, exact=True)
            return
        if watch.symbol == "&":
            modulus += 1
        if modulus < 2 or (watch.symbol == "/" and type(a) is not int):
            return
        is_a_remainder = watch.symbol in ("%", "&")
        if is_a_remainder and watch.is_tested:
            self._remainder = id(frame), a, modulus
        elif is_a_remainder:  # it may be a size, and is largest just before it starts again
            self.note(loop, frame, a, Recurrence, modulus, modulus - 1, exact=False)
        self.note(loop, frame, a, Recurrence, modulus, 0, exact=False)

    def _round(self, loop: Loop, frame: FrameType, value: float) -> None:
        """The job makes a whole number of it. A float that moves may rise and then fall, and so may an integer that
        moves at an uneven pace."""
        if is_in_users_code(frame) and (place := self.place(loop, frame)):
            trend = self._rounded.setdefault((loop, place), Trend(loop.turn, value))
            if trend.turn < loop.began and (value - trend.value) * trend.rise < 0:
                trend.restart(loop.turn, value)
            trend.see(loop.turn, value)
            self.curves.setdefault((loop, place), Curve(line_of(frame), value, loop.began)).see(value, loop.began)
            loop.rounds_a_curve |= trend.misses > (0 if isinstance(value, float) else 1)

    def search(self, loop: Loop, frame: FrameType, value: Any, collection: Any, *, exact: bool) -> None:
        remainder, self._remainder = self._remainder, None
        if (number := key_in(value)) is None or not (marks := numbers_in(collection)):
            return
        if type(collection) is range and collection.step > 1 and len(collection) > len(marks):
            self.note(loop, frame, number, Recurrence, collection.step, collection.start, exact=True)
        if remainder and remainder[0] == id(frame) and remainder[1] % remainder[2] == number:
            for mark in marks:
                self.note(loop, frame, remainder[1], Recurrence, remainder[2], mark, exact=exact)
        else:
            self.note(loop, frame, number, Threshold, marks, exact=exact)

    def _subscript(self, loop: Loop, frame: FrameType, collection: Any, key: Any) -> None:
        if type(key) is str:
            return
        if type(key) is tuple or (type(key) is slice and type(key.start) is int and key.start < 0):
            self._window(loop, frame, collection, key if type(key) is tuple else (key,))
        elif type(key) is slice:
            start, stop = number_in(key.start), number_in(key.stop)
            if type(start) is int and type(stop) is int and stop > start and not hasattr(collection, "ndim"):
                self._look_up(loop, frame, collection, start, stop - start)
        elif type(index := number_in(key)) is int and index >= 0:
            if type(collection) is dict and len(collection) and numbers_in(collection):
                self.search(loop, frame, index, collection, exact=True)
            else:
                self._look_up(loop, frame, collection, index, 0)

    def _window(self, loop: Loop, frame: FrameType, collection: Any, keys: Sequence[Any]) -> None:
        """What is cut to its last so many, as a sliding window is, stops growing there."""
        shape = (len(collection),) if type(collection) is list else getattr(collection, "shape", ())
        keys = [each for each in keys if each is not None]
        for index, each in enumerate(keys):
            if type(each) is slice and type(each.start) is int and each.start < -1 and each.stop is None:
                dimension = index - len(keys) if any(before is ... for before in keys[:index]) else index
                if isinstance(shape, tuple) and -len(shape) <= dimension < len(shape):
                    self.note(loop, frame, shape[dimension] + each.start, Threshold, (0,), exact=False)

    def _look_up(self, loop: Loop, frame: FrameType, collection: Any, index: int, width: int) -> None:
        """A collection is read only once its index is seen to move from turn to turn."""
        if not is_table(collection) or (place := self.place(loop, frame)) is None:
            return
        identity = id(collection), type(collection)
        before, self._keys[place] = self._keys.get(place), (hash(identity), index)
        if identity not in self.tables:
            if before is None or before[0] != hash(identity) or before[1] == index:
                return
            self.tables[identity] = Table(collection, line_of(frame))
            self.tables[identity].meet(before[1], width or 1)
        table = self.tables[identity]
        table.meet(index, width or 1)
        if table.sizes and self.on_lookup(table, index):
            return
        loop.has_varied |= bool(table.sizes or table.marks)
        if marks := table.marks_of_windows(index, width) if width else table.marks:
            self.note(loop, frame, index, Threshold, marks, exact=True)
