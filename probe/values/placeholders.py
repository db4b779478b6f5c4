"""What a healthy run would answer, where the numbers are unknown: they are finite, and choices are spread evenly."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .value_store import Certainty, certainty_of, is_float

_FINDS_NON_FINITE = ("isnan", "isinf", "isposinf", "isneginf")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
TESTS = (*_FINDS_NON_FINITE, *_COMPARISONS)
PICKS = ("argmax", "argmin", "max", "min", "topk", "sort", "multinomial", "kthvalue", "median", "mode")
_FIRST_PICK = 0.382  # of the way through the choices: a vocabulary has its stop tokens at either end


def healthy_answer(name: str, operands: tuple[Any, ...]) -> tuple[bool, Certainty] | None:
    """The answer to one of `TESTS` on unknown floats, for every element. None leaves it to the placeholders."""
    floats = [operand for operand in operands if isinstance(operand, Tensor) and is_float(operand)]
    unknown = [tensor for tensor in floats if certainty_of(tensor) == Certainty.UNKNOWN]
    if all(certainty_of(tensor) > Certainty.GUESSED for tensor in floats):
        return None
    if name in _FINDS_NON_FINITE:
        return False, Certainty.HEALTHY
    left, right = operands[:2]
    if left is right:  # isfinite asks x == x
        return name in ("eq", "le", "ge"), Certainty.HEALTHY
    if isinstance(right, float) and not math.isfinite(right):
        return getattr(0.0, f"__{name}__")(right), Certainty.HEALTHY
    if unknown and name in ("eq", "ne"):
        return name == "ne", Certainty.GUESSED
    if len(unknown) == 2 and left.dim():  # a mask that keeps everything needs the most memory
        return True, Certainty.GUESSED
    return None


def _picked_dimension(operator: Any, args: Any, kwargs: dict[str, Any]) -> int | None:
    for position, argument in enumerate(operator._schema.arguments):
        if argument.name == "dim":
            return args[position] if position < len(args) else kwargs.get("dim", argument.default_value)
    return -1


def spread_indices(
    operator: Any, args: Any, kwargs: dict[str, Any], shape: torch.Size, *, unevenly: bool
) -> tuple[Tensor, Certainty]:
    """The indices for one of `PICKS`. A row's picks are distinct and far apart, and each row starts one further on.

    `unevenly` is the other extreme: once every choice has been taken, all further rows pick alike.
    """
    source, dimension = args[0], _picked_dimension(operator, args, kwargs)
    if dimension is None or not source.dim():
        choices, picks = source.numel(), 1
    else:
        choices = source.shape[dimension]
        picks = shape[dimension] if len(shape) == source.dim() else 1
    rows = shape.numel() // picks
    used = picks if picks < choices else 1  # of a whole sort, a job may keep only one column
    last_start = choices // used + choices % used if unevenly else rows
    starts = torch.arange(rows, device="cpu").clamp(max=last_start)[:, None] + int(choices * _FIRST_PICK)
    indices = (starts + torch.arange(picks, device="cpu") * max(choices // picks, 1)) % choices  # [rows, picks]
    if picks > 1 and dimension is not None:
        others = list(shape)
        del others[dimension]
        indices = indices.view(*others, picks).movedim(-1, dimension)
    every_choice_is_taken = rows > 1 and rows * picks >= choices
    return indices.reshape(shape), Certainty.SPREAD if every_choice_is_taken else Certainty.GUESSED
