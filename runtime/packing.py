"""Several weights in one run of bytes, so that one allocation holds them and one copy moves them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .checkpoint import Weights
from .rounding.formats import Shape, WeightFormat, aligned
from .rounding.rounded import Kernels, Rounded
from .stored_names import Key


@dataclass(frozen=True)
class Packing:
    shapes: Mapping[str, Shape]
    weight_format: WeightFormat
    dtype: torch.dtype
    kernels: Kernels | None  # None for exact weights

    @property
    def nbytes(self) -> int:
        return self.weight_format.packed_bytes(self.shapes, self.dtype.itemsize)

    def views(self, memory: Tensor) -> dict[str, Any]:
        """Each weight by its name, as a tensor or as `Rounded`."""
        views, start = {}, 0
        for name, shape in self.shapes.items():
            parts = []
            for size in self.weight_format.part_bytes(name, shape, self.dtype.itemsize):
                parts.append(memory[start : start + size])
                start += aligned(size)
            views[name] = parts[0].view(self.dtype).view(shape) if len(parts) == 1 else self._rounded(shape[0], *parts)
        return views

    def _rounded(self, rows: int, codes: Tensor, scales: Tensor, zeros: Tensor, order: Tensor) -> Rounded:
        rounding = self.weight_format.rounding
        assert rounding is not None and self.kernels is not None
        own_zeros = zeros.view(rows, -1) if rounding.zero is None else None
        own_order = order.view(torch.int32) if rounding.is_reordered else None
        scales = scales.view(self.dtype).view(rows, -1)
        return Rounded(rounding, self.kernels, codes.view(rows, -1), scales, own_zeros, own_order)

    def fill(self, memory: Tensor, weights: Weights, layer: int, expert: int | None = None) -> dict[str, Any]:
        """Returns the views."""
        views = self.views(memory)
        for name, view in views.items():
            weights.fill(view, Key(name, layer, expert))
        return views
