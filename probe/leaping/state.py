"""A job's state at the head of a loop: all that rises evenly from turn to turn, and how to move it ahead.

That is counters wherever they are kept, the places of iterators, and lists and tensors that grow. Each is known by its
path from the stack, so nothing of the job's is kept alive between turns.
"""

from __future__ import annotations

import argparse
import collections
import functools
import itertools
import math
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from types import CellType, FrameType, FunctionType, GeneratorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..values.source_lines import is_users
from .growing import add_entries, collects_outputs, grow, is_plain_data, own_host_parts
from .iterators import Cursor, cursor_of, inner_iterators
from .numbers import number_in
from .slots import Slots, variables_of
from .trend import Trend
from .whose import is_followed, is_followed_class

_DEEPEST, _MOST_OBJECTS, _WIDEST = 12, 50_000, 300
_LONGEST_LIST, _MOST_ITEMS_MEASURED = 5_000_000, 1000
_SEQUENCES = (list, tuple, collections.deque)
_DICTS = (dict, collections.OrderedDict, collections.defaultdict)
_TORCHS_OWN = ("_parameters", "state")  # of a module and of an optimizer: many tensors, and no counter


class Place(NamedTuple):
    """Where one number of the state is."""

    holder: Any  # a dict, a list, a frame's slots, or an object
    key: Any
    value: Any  # the number itself, or what it measures
    dimension: int | None = None  # of a tensor, if the number is its size there


@functools.cache
def _has_state(kind: type) -> bool:
    is_a_bag = issubclass(kind, argparse.Namespace | SimpleNamespace | torch.nn.Module)
    return is_a_bag or (is_followed_class(kind) and not issubclass(kind, torch.utils.data.Dataset))


def _variables(frame: FrameType) -> Iterator[tuple[Any, Any, Any]]:
    slots = Slots(frame)
    for index in range(len(variables_of(frame.f_code))):
        yield slots, index, slots[index]


def _parts_of(value: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Each with its holder and its key. The holder is None where a part cannot be replaced."""
    kind = type(value)
    if issubclass(kind, dict):
        if dict.__len__(value) <= _WIDEST or "__name__" in dict.keys(value):
            yield from ((value, key, each) for key, each in list(dict.items(value)) if type(key) in (str, int))
    elif kind in _SEQUENCES:
        if len(value) <= _WIDEST:
            yield from ((value if kind is list else None, index, each) for index, each in enumerate(list(value)))
    elif kind is CellType:
        if value != CellType():
            yield value, "cell_contents", value.cell_contents
    elif kind is FunctionType:
        if is_followed(value.__code__.co_filename, value.__globals__):
            yield from ((None, index, cell) for index, cell in enumerate(value.__closure__ or ()))
            yield None, "attributes", vars(value)
    elif kind is MethodType:
        yield None, "self", value.__self__
    elif issubclass(kind, ModuleType):
        if isinstance(file := vars(value).get("__file__"), str) and is_users(file, vars(value)):
            yield None, "globals", vars(value)
    elif issubclass(kind, type):
        if is_followed_class(value):
            yield from ((value, key, each) for key, each in vars(value).items() if type(each) is int)
    elif hasattr(kind, "__next__") and not _has_state(kind):
        yield from ((None, f"source {index}", each) for index, each in enumerate(inner_iterators(value)))
        frame = value.gi_frame if kind is GeneratorType and not value.gi_running else None
        if frame and is_followed(frame.f_code.co_filename, frame.f_globals):
            yield from (each for each in _variables(frame) if not isinstance(each[2], Tensor | dict))  # its next batch
    elif _has_state(kind):
        yield from _attributes(value)


def _attributes(value: Any) -> Iterator[tuple[Any, Any, Any]]:
    kind = type(value)
    if kind.__dictoffset__:
        own = object.__getattribute__(value, "__dict__")
        skipped = _TORCHS_OWN if issubclass(kind, torch.nn.Module | torch.optim.Optimizer) else ()
        for key, each in list(own.items()):
            if key not in skipped and not (type(each) is collections.OrderedDict and not each):
                yield own, key, each
    for name in vars(kind).get("__slots__", ()):
        yield value, name, getattr(value, name, None)
    yield None, "class", kind


def _places(frame: FrameType, iterator: Any, modules: Collection[dict[str, Any]]) -> dict[Hashable, Place]:
    waiting: collections.deque[tuple[Hashable, Any, Any, Any, int]] = collections.deque()
    waiting.append(("iterator", None, None, iterator, 0))
    each: FrameType | None = frame
    while each:
        if is_followed(each.f_code.co_filename, each.f_globals):
            waiting += [((id(each.f_code), key), slots, key, value, 0) for slots, key, value in _variables(each)]
        each = each.f_back
    waiting += [(id(module), None, None, module, 0) for module in modules]
    found, met = {}, {}
    while waiting and len(met) < _MOST_OBJECTS:
        path, holder, key, value, depth = waiting.popleft()
        kind = type(value)
        if kind is int or kind is float or (kind.__module__ == "numpy" and number_in(value) is not None):
            if holder is not None:
                found[path] = Place(holder, key, value)
        elif value is not None and kind is not str and kind is not bool and id(value) not in met:
            met[id(value)] = value
            if kind is Tensor:
                found |= _of_tensor(path, value)
                continue
            if cursor := cursor_of(value):
                found[path] = Place(None, None, cursor)
            elif kind in _SEQUENCES or (kind in _DICTS and collects_outputs(value)):
                found[path] = Place(holder, key, value)
            if depth < _DEEPEST and not issubclass(kind, Tensor):
                waiting += [(hash((path, part[1])), *part, depth + 1) for part in _parts_of(value)]
    return found


def _of_tensor(path: Hashable, tensor: Tensor) -> dict[Hashable, Place]:
    if tensor.requires_grad or tensor.is_nested or tensor.layout != torch.strided or tensor.is_meta:
        return {}
    if tensor.numel() == 1 and tensor.untyped_storage().nbytes() == tensor.nbytes:
        return {} if number_in(tensor) is None else {path: Place(None, None, tensor)}
    return {(path, index, tensor.dim()): Place(None, None, tensor, index) for index in range(tensor.dim())}


def _number_at(place: Place) -> float:
    value = place.value
    if place.dimension is not None:
        return value.shape[place.dimension]
    if isinstance(value, Cursor):
        return value.position
    return len(value) if type(value) in _SEQUENCES + _DICTS else number_in(value) or 0


def _has_ended(value: Any) -> bool:
    return isinstance(value, Cursor) and value.left <= 0


@dataclass
class _Range:
    """Of a number that goes round, such as the index of a ring."""

    low: float
    high: float
    rounds: int = 1


class State:
    """Of one loop."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, float] = {}  # at the last head
        self._trends: dict[Hashable, Trend] = {}  # of those that have changed
        self._ranges: dict[Hashable, _Range] = {}
        self._ended: set[Hashable] = set()  # the iterators that had nothing left at the last head
        self._just_ended: set[Hashable] = set()
        self._turn = 0
        self.heads = 0  # that were seen since the loop began

    def look(self, frame: FrameType, iterator: Any, modules: Collection[dict[str, Any]], turn: int) -> Look:
        places = _places(frame, iterator, modules)
        numbers = {path: _number_at(place) for path, place in places.items()}
        ended = {path for path in self._trends.keys() & places.keys() if _has_ended(places[path].value)}
        if any(path in ended or path not in places for path in self._just_ended):
            self.heads = 0  # a wrapper was a batch ahead, and nothing shows any more that it is about to end
        self._ended, self._just_ended = ended, ended - self._ended
        has_news, is_at_an_end = False, bool(self._just_ended)  # a last batch may be short
        for path, number in numbers.items():
            trend = self._trends.get(path)
            if not self.heads or path not in self._numbers:
                if trend:
                    trend.restart(turn, number)
            elif trend and is_at_an_end and trend.hits and trend.period == 1 and number > trend.value:
                trend.restart(turn, number)
            elif trend or number != self._numbers[path]:
                has_news |= trend is None
                self._see(path, turn, number)
        self._numbers, self._turn, self.heads = numbers, turn, self.heads + 1
        return Look({path: places[path] for path in self._trends.keys() & places.keys()}, self, turn, has_news)

    def _see(self, path: Hashable, turn: int, number: float) -> None:
        trend = self._trends.setdefault(path, Trend(self._turn, self._numbers[path]))
        if trend.hits and (number - trend.value) * trend.rise < 0:
            rounds = self._ranges[path].rounds + 1 if path in self._ranges else 1
            self._ranges[path] = _Range(min(number, trend.value), max(number, trend.value), rounds)
            trend.restart(turn, number)
        else:
            trend.see(turn, number)

    def begin_phase(self) -> None:
        for each in self._ranges.values():
            each.rounds = min(each.rounds, 1)


@dataclass
class Look:
    """The state at one head of the loop. It holds the job's objects, so it must not be kept."""

    places: dict[Hashable, Place]
    state: State
    turn: int
    has_news: bool  # something changed for the first time

    def moving(self, periods: Collection[int]) -> Iterator[tuple[Hashable, Place, Trend]]:
        """What changes only now and then must have done so twice, at the pace of something that recurs."""
        for path, place in self.places.items():
            trend = self.state._trends[path]
            if trend.rise and (trend.hits or (trend.period > 1 and trend.period in periods)):
                yield path, place, trend

    def periods(self) -> set[int]:
        """Of iterators that start again."""
        ranges, trends = self.state._ranges, self.state._trends
        cursors = [path for path in ranges.keys() & self.places.keys() if isinstance(self.places[path].value, Cursor)]
        return {round((ranges[path].high - ranges[path].low) / (trends[path].rise or 1)) + 1 for path in cursors}

    def cursors(self) -> Iterator[tuple[Hashable, Cursor, Trend]]:
        """One that was seen to start again twice no longer holds the loop back, and is left where it is."""
        for path, place, trend in self.moving(()):
            goes_round = path in self.state._ranges and self.state._ranges[path].rounds > 1
            if isinstance(place.value, Cursor) and trend.rise > 0 and not goes_round:
                yield path, place.value, trend

    def is_unsettled(self) -> bool:
        """Whether something has just moved, at a pace that is not known yet."""
        trends = map(self.state._trends.__getitem__, self.places)
        return any(each.rise and each.since == self.turn and not each.hits and each.misses < 3 for each in trends)

    def collects_objects(self) -> bool:
        """As a loop does that builds a model. Repeating its last one would not give what the job builds."""
        grown = (place.value for _, place, trend in self.moving(()) if trend.rise > 0)
        return any(type(each) in _SEQUENCES and each and not is_plain_data(each[-1]) for each in grown)

    @functools.cached_property
    def card_bytes_a_turn(self) -> float:
        """By which the tensors grow that a leap will enlarge."""
        return sum(
            place.value.nbytes / place.value.shape[place.dimension] * trend.rise / trend.period
            for _, place, trend in self.moving(())
            if place.dimension is not None and trend.rise > 0 and place.value.is_cuda and place.value.numel()
        )

    def repeated_on_host(self, turns: int, periods: Collection[int]) -> Iterator[tuple[Any, int]]:
        """A part of each item that a leap will repeat in a list or dict, with the RAM that its copies would take."""
        for _, place, trend in self.moving(periods):
            rows, rise = place.value, int(trend.rise)
            if type(rows) in _SEQUENCES + _DICTS and 0 < rise <= len(rows) // 2:
                latest = list(itertools.islice(reversed(rows.values() if type(rows) in _DICTS else rows), 2 * rise))
                stride = rise // _MOST_ITEMS_MEASURED + 1
                copies = trend.rises_until(self.turn + turns) * stride
                for index in range(0, rise, stride):
                    if parts := own_host_parts(latest[index], latest[index + rise]):
                        yield max(parts, key=lambda each: each[0])[1], copies * sum(size for size, _ in parts)

    def move(self, turns: int, periods: Collection[int]) -> None:
        state, turn, cursors = self.state, self.turn + turns, {path for path, _, _ in self.cursors()}
        moving = {path: place for path, place, _ in self.moving(periods)}
        for path, trend in state._trends.items():
            if not (place := moving.get(path)) or (isinstance(place.value, Cursor) and path not in cursors):
                trend.since, trend.turn = trend.since + turns * bool(trend.hits), turn
                continue
            number = trend.at(turn)
            if (limits := state._ranges.get(path)) and not isinstance(place.value, Cursor):
                number = limits.low + (number - limits.low) % (limits.high - limits.low + abs(trend.rise))
            _change(place, number - trend.value, trend.rise)
            trend.since = trend.turn_after(trend.rises_until(turn))
            trend.turn, trend.value = (
                turn,
                _number_at(place) if place.holder is None and path not in cursors else number,
            )
            state._numbers[path] = trend.value
        state._turn = turn


def _change(place: Place, change: Any, rise: Any) -> None:
    holder, key, value, dimension = place
    if not change or not math.isfinite(change):
        return
    if isinstance(value, Cursor):
        value.advance(change)
    elif dimension is not None:
        if change > 0:
            grow(value, dimension, change)
    elif isinstance(value, Tensor):
        with torch.inference_mode(value.is_inference()):
            value.add_(change)
    elif type(value) in _DICTS:
        if len(value) > 1 and 0 < change <= _LONGEST_LIST:
            add_entries(value, change)
    elif type(value) not in _SEQUENCES:
        _put(holder, key, value + change)
    elif change > 0 and len(value) + change <= _LONGEST_LIST:
        more = [value[index] for index in range(-min(rise, len(value)), 0)] * (change // rise)
        if type(value) is not tuple:
            value.extend(more)
        elif holder is not None:
            _put(holder, key, value + tuple(more))


def _put(holder: Any, key: Any, value: Any) -> None:
    if isinstance(holder, dict | list | Slots):
        holder[key] = value
    elif isinstance(holder, type):
        setattr(holder, key, value)
    else:
        object.__setattr__(holder, key, value)
