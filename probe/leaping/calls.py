"""Stands in for the functions through which a counter or a random draw may decide something."""

from __future__ import annotations

import functools
import itertools
import math
import os
import sys
from collections.abc import Callable, Hashable, Sequence
from types import FrameType
from typing import Any

from . import draws
from .conditions import Recurrence, Threshold
from .instructions import Watch
from .iterators import has_begun, is_opaque
from .leaper import Leaper
from .loops import Loop
from .numbers import key_in
from .observer import Observer, is_in_users_code, line_of
from .sizes import elements_in
from .slots import Slots
from .tables import Table, numbers_in

_SEARCHES = ("get", "bisect", "bisect_left", "bisect_right", "interp", "searchsorted", "count", "digitize")
_READS = ("open", "load", "load_file", "imread", "read_image", "read_csv", "read_parquet", "loadtxt", "read_text")
_PICKS = ("choice", "choices", "sample")
_EXTREMES = {"sin": (math.pi / 2, 3 * math.pi / 2), "cos": (0, math.pi)}
_TURNING = ("min", "max", "abs", *_EXTREMES)  # a size made with one of these may be largest halfway
CALLED_NAMES = draws.NAMES | {*_SEARCHES, *_READS, *_PICKS, *_TURNING, "divmod", "next"}


class Calls:
    def __init__(self, leaper: Leaper, observer: Observer, random_draws: draws.Draws) -> None:
        self._leaper, self._observer, self._draws = leaper, observer, random_draws
        self._paths: dict[Hashable, str] = {}  # that each place read first
        self.file_readers: set[tuple[Loop, str]] = set()  # lines that read another file in each turn

    def see(self, frame: FrameType, watch: Watch) -> None:
        """It is on top of the stack, or under `self` or an empty slot. A function of ours takes its place."""
        slots = Slots(frame)
        for index in (watch.top - 1, watch.top - 2):
            function = slots[index]
            name = getattr(function, "__name__", None) if callable(function) else None
            if isinstance(name, str) and name.startswith(watch.symbol):  # `bisect` is named `bisect_right`
                owner = slots[watch.top - 1] if index == watch.top - 2 else None
                if stand_in := self._stand_in(frame, name, function, owner):
                    slots[index] = stand_in
                return

    def _stand_in(self, frame: FrameType, name: str, function: Any, owner: Any) -> Callable[..., Any] | None:
        if name not in CALLED_NAMES:
            return None
        if name in draws.NAMES | set(_PICKS) and draws.is_a_draw(function, owner):
            return functools.partial(self._draw, function)
        if self._leaper.innermost(major=True) is None or name in draws.NAMES | set(_PICKS):
            return None
        if name == "get" and not numbers_in(owner if owner is not None else getattr(function, "__self__", None)):
            return None
        if name in _READS + _TURNING and not is_in_users_code(frame):
            return None
        return functools.partial(self._call, function)

    def _draw(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        frame, name = sys._getframe(1), function.__name__
        rows = next((each for each in args[:2] if isinstance(each, list | tuple)), None) if name in _PICKS else None
        site, loop = (id(frame.f_code), frame.f_lasti), self._leaper.innermost(major=False)
        if name in draws.NAMES:
            result = self._draws.draw(site, line_of(frame), loop, function, args, kwargs)
        else:
            result = function(*args, **kwargs)
        if rows and loop and elements_in(rows[0]) > 1:
            table = self._observer.tables.get((id(rows), type(rows))) or Table(rows, line_of(frame))
            self._observer.tables[id(rows), type(rows)], table.is_drawn_from = table, True
            table.largest_met = max(table.largest_met, *map(elements_in, [result] if name == "choice" else result))
            loop.has_varied |= bool(table.sizes)
        return result

    def _call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        frame, name = sys._getframe(1), function.__name__
        if loop := self._leaper.innermost(major=True):
            self._note_call(loop, frame, name, (getattr(function, "__self__", None), *args), kwargs)
        return function(*args, **kwargs)

    def _note_turning_point(self, loop: Loop, frame: FrameType, name: str, numbers: list[float]) -> None:
        if not numbers or not all(map(math.isfinite, numbers)):
            return
        for angle in _EXTREMES.get(name, ()):
            self._observer.note(loop, frame, numbers[0], Recurrence, 2 * math.pi, angle, exact=False)
        for one, other in [(numbers[0], 0)] if name == "abs" else itertools.combinations(numbers[:4], 2):
            self._observer.note(loop, frame, one - other, Threshold, (0,), exact=False)

    def _note_call(self, loop: Loop, frame: FrameType, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if name == "divmod" and len(args) == 3:
            self._observer.divide(loop, frame, Watch("divide", symbol="%"), *args[1:])
        elif name in _TURNING:
            self._note_turning_point(loop, frame, name, [each for each in args if type(each) in (int, float)])
        elif name == "next":
            if is_in_users_code(frame) and has_begun(args[1]) and is_opaque(args[1]):
                loop.obstacle = "iterator"
        elif name in _READS:
            path = next((os.fspath(each) for each in args if isinstance(each, str | os.PathLike)), None)
            writes = any(isinstance(mode, str) and set(mode) & set("wax") for mode in (*args[2:3], kwargs.get("mode")))
            place = None if writes else self._observer.place(loop, frame)
            if path and place and self._paths.setdefault(place, path) != path:
                self.file_readers.add((loop, line_of(frame)))
        elif (value := next((each for each in args if key_in(each) is not None), None)) is not None:
            collection = next((each for each in args if numbers_in(each)), None)
            self._observer.search(loop, frame, value, collection, exact=True)
