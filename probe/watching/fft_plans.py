"""An upper estimate of what cuFFT takes on a card, where the virtual GPU takes nothing."""

from __future__ import annotations

import heapq
import math
from typing import Any

import torch

from ...devices.units import MIB

OPERATORS = ("aten::_fft_r2c", "aten::_fft_c2r", "aten::_fft_c2c")

_PLAN_BYTES = MIB  # twice what each took in pytorch/pytorch#94893
# In complex numbers for each point, for a length with a large prime factor and for any other. cuFFT's manual gives
# those of the work area. Bluestein's algorithm keeps a chirp, and its transform at up to four times the length.
_TABLES, _WORK_AREA = {True: 5, False: 1}, {True: 8, False: 1}


def _has_large_factor(length: int) -> bool:
    for prime in (2, 3, 5, 7):
        while length > 1 and length % prime == 0:
            length //= prime
    return length > 1


class FftPlans:
    """PyTorch keeps a plan for each shape, outside its allocator, up to the size of its cache."""

    def __init__(self) -> None:
        self._plan_bytes: dict[tuple[Any, ...], int] = {}
        self._work_area_bytes = 0
        self.most_kept = 0

    def observe(self, operator: Any, args: Any, _kwargs: Any) -> None:
        signal, dimensions = args[:2]
        lengths = [signal.shape[each] for each in dimensions]
        if not lengths or not signal.numel():
            return
        transforms = signal.numel() // math.prod(lengths)
        if operator._schema.name == "aten::_fft_c2r":
            lengths[-1] = args[3]
        if (key := (operator, signal.dtype, transforms, *lengths)) in self._plan_bytes:
            return
        number_bytes = signal.element_size() * (1 if signal.is_complex() else 2)
        table_numbers = sum(_TABLES[_has_large_factor(length)] * length for length in lengths)
        work_numbers = _WORK_AREA[any(map(_has_large_factor, lengths))] * transforms * math.prod(lengths)
        self._plan_bytes[key] = _PLAN_BYTES + table_numbers * number_bytes
        self._work_area_bytes = max(self._work_area_bytes, work_numbers * number_bytes)
        cache_size = torch.backends.cuda.cufft_plan_cache[signal.device].max_size
        self.most_kept = max(self.most_kept, min(len(self._plan_bytes), cache_size), 1)

    def most_bytes(self) -> int:
        return sum(heapq.nlargest(self.most_kept, self._plan_bytes.values())) + self._work_area_bytes
