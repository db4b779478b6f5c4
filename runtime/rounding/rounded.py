"""A matrix of rounded numbers. Its rows are a weight's rows, or the keys or the values of tokens."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from .formats import Rounding


class Kernels(Protocol):
    """What works on rounded numbers: the module `triton_kernels`, or the module `reference`."""

    def assign(self, matrix: Rounded, numbers: Tensor) -> None:
        """`Rounded.assign`, for a rounding that has groups and one zero, as KV's has."""
        ...

    def widen(self, matrix: Rounded, out: Tensor) -> Tensor:
        """Writes the numbers to out [rows, columns], and returns it."""
        ...

    def product(self, x: Tensor, weight: Rounded, bias: Tensor | None, add_to: Tensor | None) -> Tensor:
        """x [1, columns] -> [1, rows], added in place to `add_to` if that is given."""
        ...

    def attend(self, q: Tensor, keys: Rounded, values: Rounded) -> tuple[Tensor, Tensor]:
        """q [1, heads, size] over all rows -> output like q, and log-sum-exp [1, heads]."""
        ...


@dataclass(frozen=True)
class Rounded:
    rounding: Rounding
    kernels: Kernels
    codes: Tensor  # uint8 [rows, columns * bits / 8]. Of two 4-bit codes, the first is in the low half of their byte
    scales: Tensor  # [rows, groups]
    zeros: Tensor | None = None  # uint8 [rows, groups]

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1] * 8 // self.rounding.bits

    def rows(self, start: int, stop: int) -> Rounded:
        zeros = None if self.zeros is None else self.zeros[start:stop]
        return replace(self, codes=self.codes[start:stop], scales=self.scales[start:stop], zeros=zeros)

    def widened(self) -> Tensor:
        return self.kernels.widen(self, self.scales.new_empty(self.shape))

    def assign(self, numbers: Tensor) -> None:
        """Rounds numbers [rows, columns] to the nearest codes. They may come from another device."""
        bits, zero = self.rounding.bits, self.rounding.zero
        if zero is None:
            zero = 2 ** (bits - 1)
            assert self.zeros is not None
            self.zeros.fill_(zero)
        top = 2**bits - 1
        groups = numbers.float().unflatten(1, (self.scales.shape[1], -1))
        scales = torch.linalg.vector_norm(groups, torch.inf, -1).mul_(1 / (top - zero)).to(self.scales.dtype)
        # A group of zeros gets any codes, and a scale of 0.
        codes = (groups / scales[..., None]).add_(zero + 0.5).clamp_(0, top).to(torch.uint8).flatten(1)
        self.codes.copy_(codes if bits == 8 else codes[:, ::2].add(codes[:, 1::2], alpha=16))
        self.scales.copy_(scales)
