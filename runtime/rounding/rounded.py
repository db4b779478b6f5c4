"""A matrix of rounded numbers. Its rows are a weight's rows, or the keys or the values of tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..rope import Angles
from .formats import Rounding


class Kernels(Protocol):
    """What works on rounded numbers, and decodes in a graph: the module `triton_kernels`, or the module `reference`.

    A `position` is a tensor [1] on the device: that of the one new token, whose row is that modulo the rows.
    """

    def store(
        self, keys: Matrix, values: Matrix, kv: Tensor, centre: Tensor | None = None, position: Tensor | None = None
    ) -> None:
        """Writes kv [n, 2, columns] to the first rows or to that of `position`, less `centre` from each key."""
        ...

    def widen(self, matrix: Rounded, out: Tensor) -> Tensor:
        """Writes the numbers to out [rows, columns], and returns it."""
        ...

    def product(self, x: Tensor, weight: Matrix, bias: Tensor | None = None, add_to: Tensor | None = None) -> Tensor:
        """x [few, columns] -> [few, rows], added in place to `add_to` if that is given."""
        ...

    def expert_product(self, x: Tensor, experts: Sequence[Matrix], chosen: Tensor) -> Tensor:
        """Each row of x [few, columns] by its own expert, of chosen [few]. Experts are evenly spaced in memory."""
        ...

    def attend(self, q: Tensor, keys: Matrix, values: Matrix, position: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """q [1, heads, size] over all rows, or those up to `position` -> output like q, and log-sum-exp [1, heads]."""
        ...

    def rotate(self, qk: Tensor, angles: Angles, norms: HeadNorms | None) -> None:
        """Norms one token's queries and keys [1, heads, size], and applies RoPE, in place."""
        ...

    def gated(self, gate_up: Tensor, activation: str) -> Tensor:
        """The middle of an MLP: [few, 2 * mlp] -> [few, mlp]."""
        ...


class HeadNorms(NamedTuple):
    query_heads: int  # the rest are keys
    queries: Tensor
    keys: Tensor
    eps: float


@dataclass(frozen=True)
class Rounded:
    rounding: Rounding
    kernels: Kernels
    codes: Tensor  # uint8 [rows, columns * bits / 8]. Of two 4-bit codes, the first is in the low half of their byte
    scales: Tensor  # [rows, groups]
    zeros: Tensor | None = None  # uint8 [rows, groups]
    order: Tensor | None = None  # int32 [columns]: the input that each column multiplies, if they are not in order

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1] * 8 // self.rounding.bits

    def rows(self, start: int, stop: int) -> Rounded:
        zeros = None if self.zeros is None else self.zeros[start:stop]
        return replace(self, codes=self.codes[start:stop], scales=self.scales[start:stop], zeros=zeros)

    def in_its_order(self, x: Tensor) -> Tensor:
        """The inputs [n, columns] of a weight."""
        return x if self.order is None else x.index_select(1, self.order)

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


Matrix = Tensor | Rounded  # exact, or rounded
