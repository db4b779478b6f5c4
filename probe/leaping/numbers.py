"""What counts as a number."""

from __future__ import annotations

import datetime
import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ..values import value_store as values

_MOST_DIGITS = 12


def number_in(value: Any) -> float | None:
    """An int or a float, also from NumPy, from a time, or from a tensor of one known element."""
    kind = type(value)
    if kind is int:
        return value
    if kind is float:
        return value if math.isfinite(value) else None
    if kind is Tensor:
        return _known_number(value)
    if kind is datetime.timedelta:
        return value.total_seconds()
    if kind is datetime.datetime:
        return value.timestamp()
    if kind.__module__ == "numpy" and getattr(value, "shape", None) == ():
        return number_in(value.item())
    return None


def key_in(value: Any) -> float | None:
    """Also from text that ends in a number, as the keys of a schedule in JSON do."""
    if type(value) is not str:
        return number_in(value)
    digits = value[len(value.rstrip("0123456789")) :]
    return int(digits) if 0 < len(digits) <= _MOST_DIGITS else None


def _known_number(tensor: Tensor) -> float | None:
    if tensor.is_nested or tensor.numel() != 1 or tensor.layout != torch.strided or tensor.is_meta:
        return None
    if values.certainty_of(tensor) is not values.Certainty.EXACT:
        return None
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return number_in(values.read(tensor).item())
