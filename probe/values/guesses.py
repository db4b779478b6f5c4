"""Notes where the user's own code reads a placeholder, and in a second run answers from the other side."""

from __future__ import annotations

import dis
import functools
import operator
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from ...devices.patching import Original, wrap
from .source_lines import Site, caller, users_line, users_own_call

_LOW, _MORE = 1e-3, 1000  # the other side of the placeholders 1.0 and 0
_MOST_SIZES = 4  # a longer array of integers holds indices, which must stay valid
_TIMES = {"branch": 2, "size": 1000, "value": 1000}  # that one line gets another answer, so that every loop ends
_COMPARISONS = ("lt", "le", "gt", "ge")
_ARITHMETIC = ("add", "sub", "mul", "truediv")


class Guesses:
    def __init__(self, peak_bytes: Callable[[], int] = int) -> None:
        self.uses: list[tuple[str, str, int]] = []  # the line, a key of _TIMES or "routing", and the peak until then
        self.last_guess: Site | None = None
        self.last_read_by_library: Site | None = None  # the user's line, until the next operator that makes a tensor
        self._peak_bytes = peak_bytes
        self._counts: Counter[tuple[str, str]] = Counter()
        self._left_alone: Collection[str] | None = None  # None in the first run
        self._answered_otherwise: Collection[str] = ()  # lines where the job failed on its placeholder
        self._has_routed = False
        self._wanted: type | None = None  # what the tensor that is being read is converted to
        self._followed: _Followed | None = None  # what it then gives, since an operator cannot return a subclass

    def answer_from_other_side(self, left_alone: Collection[str] | None, always: Collection[str]) -> None:
        """For the rest of the process: on the lines `always`, and in a second run on all that are not left alone."""
        self._left_alone, self._answered_otherwise = left_alone, always
        for name, wanted in (("__bool__", bool), ("__int__", int), ("item", _Followed)):
            wrap(f"torch:Tensor.{name}")(functools.partial(self._convert, wanted))

    def _convert(self, wanted: type, read: Original, tensor: Tensor) -> Any:
        self._wanted, self._followed = wanted, None
        try:
            value = read(tensor)
        finally:
            self._wanted = None
        return value if self._followed is None else self._followed

    def takes_other_side(self, kind: str) -> bool:
        """Notes a use of a placeholder, if it is the user's own and is not only printed."""
        if self._answered_otherwise and str(site := users_line()) in self._answered_otherwise:
            self.last_guess = site
            return True
        if not (site := users_own_call()) or _is_formatted(site) or str(site) in (self._left_alone or ()):
            return False
        self.last_guess = site
        self._counts[str(site), kind] += 1
        if (count := self._counts[str(site), kind]) <= _TIMES["branch"]:
            self.uses.append((str(site), kind, self._peak_bytes()))
        return self._left_alone is not None and count <= _TIMES[kind]

    def note_routing(self) -> None:
        """Evenly spread indices gave a size, or reached the host. Libraries count too, since they hold the experts."""
        if not self._has_routed and not ((own := users_own_call()) and _is_formatted(own)):
            self._has_routed = True
            self.uses.append((str(caller()), "routing", self._peak_bytes()))

    def number(self, value: Any) -> Any:
        """What the job gets for one that it reads."""
        if isinstance(value, bool) or self._wanted is bool:
            return not value if self.takes_other_side("branch") else value
        if isinstance(value, int) or self._wanted is int:
            return value + _MORE if self.takes_other_side("size") else value
        if not self.takes_other_side("value"):
            return value
        if (
            self._wanted is _Followed
            and isinstance(value, float)
            and str(self.last_guess) not in self._answered_otherwise
        ):
            self._followed = _Followed(_LOW, value, self)
        return _LOW

    def array(self, copy: Tensor) -> None:
        """Changes one that the job has copied to the host."""
        if copy.dtype == torch.bool:
            copy ^= self.takes_other_side("branch")
        elif copy.is_floating_point() and self.takes_other_side("value"):
            copy.fill_(_LOW)
        elif copy.dtype in (torch.int32, torch.int64) and copy.numel() <= _MOST_SIZES and self.takes_other_side("size"):
            copy += _MORE


@functools.cache
def _is_formatted(site: Site) -> bool:
    following = (each.opname for each in dis.get_instructions(site.code) if each.offset >= site.offset)
    return next(name for name in following if "CALL" not in name and name != "LOAD_CONST").startswith("FORMAT_")


class _Followed(float):
    """A float of the second run that knows its value in the first, so that a comparison can come out the other way."""

    first: float
    guesses: Guesses

    def __new__(cls, value: float, first: float, guesses: Guesses) -> _Followed:
        self = super().__new__(cls, value)
        self.first, self.guesses = first, guesses
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)

    def __int__(self) -> int:
        return int(self.first) + _MORE * self.guesses.takes_other_side("size")

    def _compare(self, other: Any, name: str) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        at_first = getattr(operator, name)(self.first, getattr(other, "first", other))
        return bool(at_first) != (abs(other) != torch.inf and self.guesses.takes_other_side("branch"))

    def _compute(self, other: Any, name: str) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        compute = getattr(float, f"__{name}__")
        return _Followed(compute(self, other), compute(self.first, getattr(other, "first", other)), self.guesses)


for _name in _COMPARISONS:
    setattr(_Followed, f"__{_name}__", lambda self, other, name=_name: self._compare(other, name))
for _name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC)):
    setattr(_Followed, f"__{_name}__", lambda self, other, name=_name: self._compute(other, name))
