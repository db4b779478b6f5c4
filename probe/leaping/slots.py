"""A running frame's variables and operands, by their place in CPython's memory.

Python's tracing says which instruction is next, but not what it is about to compare. `f_locals` would keep a copy of
every variable, and so keep tensors alive that the job has let go. `is_supported` proves the layout before any use.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from types import CodeType, FrameType
from typing import Any

_WORD = ctypes.sizeof(ctypes.c_void_p)
_TAG = 3  # from Python 3.14, these bits mark a reference that the slot does not own
_MOST_WORDS = 64  # before a frame's first variable
_word_at = ctypes.c_size_t.from_address


def _record_of(frame: FrameType) -> int:
    """From Python 3.11 a frame object only points to it, after its header and `f_back`."""
    return _word_at(id(frame) + 3 * _WORD).value if sys.version_info >= (3, 11) else id(frame)


@functools.cache
def _first_slot() -> int | None:
    """How far into a frame's record its variables begin. It is found by looking for two that are known."""
    is_plain_cpython = sys.implementation.name == "cpython" and object.__basicsize__ == 2 * _WORD
    if not is_plain_cpython or sys.version_info >= (3, 15):
        return None
    return _look_for(object(), object())


def _look_for(first: object, second: object) -> int | None:
    record, wanted = _record_of(sys._getframe()), (id(first), id(second))
    for offset in range(0, _MOST_WORDS * _WORD, _WORD):
        if (_word_at(record + offset).value & ~_TAG, _word_at(record + offset + _WORD).value & ~_TAG) == wanted:
            return offset
    return None


def is_supported() -> bool:
    return _first_slot() is not None


def variables_of(code: CodeType) -> tuple[str, ...]:
    """In the order of their slots. The operands come after them."""
    cells = code.co_cellvars
    if sys.version_info >= (3, 11):  # an argument that is a cell has only one slot
        cells = tuple(name for name in cells if name not in code.co_varnames)
    return code.co_varnames + cells + code.co_freevars


class Slots:
    """Use it only while the frame stands still, and keep none: it holds the frame."""

    def __init__(self, frame: FrameType) -> None:
        self._frame, self._start = frame, _record_of(frame) + (_first_slot() or 0)

    def __getitem__(self, index: int) -> Any:
        """None for an empty slot."""
        address = _word_at(self._start + index * _WORD).value & ~_TAG
        return ctypes.cast(address, ctypes.py_object).value if address else None

    def __setitem__(self, index: int, value: Any) -> None:
        word = _word_at(self._start + index * _WORD)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
        old, word.value = word.value, id(value)
        if old and not old & _TAG:
            ctypes.pythonapi.Py_DecRef(ctypes.c_void_p(old))
        if sys.version_info < (3, 11):  # after tracing it copies `f_locals` over the slots, so that is read afresh
            _ = self._frame.f_locals


def field_of(iterator: object, index: int) -> ctypes.c_ssize_t:
    """A word of a built-in object, after its header. `enumerate` and `itertools` keep their counts there."""
    return ctypes.c_ssize_t.from_address(id(iterator) + (2 + index) * _WORD)
