"""Each Triton kernel's reference in plain PyTorch. `rounded.Kernels` says what they compute."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import rope
from ..kernels import fused_attention
from ..linear import gated, linear
from .rounded import HeadNorms, Matrix, Rounded

__all__ = ["attend", "expert_product", "gated", "product", "rotate", "store", "widen"]


def store(
    keys: Matrix, values: Matrix, kv: Tensor, centre: Tensor | None = None, position: Tensor | None = None
) -> None:
    first = 0 if position is None else int(position) % keys.shape[0]
    for matrix, numbers in ((keys, kv[:, 0] if centre is None else kv[:, 0] - centre), (values, kv[:, 1])):
        if isinstance(matrix, Rounded):
            matrix.rows(first, first + len(kv)).assign(numbers)
        else:
            matrix[first : first + len(kv)] = numbers


def widen(matrix: Rounded, out: Tensor) -> Tensor:
    if matrix.rounding.bits == 8:
        out.copy_(matrix.codes)
    else:
        out[:, ::2], out[:, 1::2] = matrix.codes & 15, matrix.codes >> 4
    groups = out.unflatten(1, (matrix.scales.shape[1], -1))
    groups.sub_(matrix.rounding.zero or 0 if matrix.zeros is None else matrix.zeros[..., None])
    groups.mul_(matrix.scales[..., None])
    return out


def product(x: Tensor, weight: Matrix, bias: Tensor | None = None, add_to: Tensor | None = None) -> Tensor:
    if isinstance(weight, Rounded):
        x, weight = weight.in_its_order(x), widen(weight, x.new_empty(weight.shape))
    return linear(x, weight, bias, add_to)


def expert_product(x: Tensor, experts: Sequence[Matrix], chosen: Tensor) -> Tensor:
    return torch.cat([product(row, experts[index]) for row, index in zip(x.split(1), chosen.tolist(), strict=True)])


def attend(q: Tensor, keys: Matrix, values: Matrix, position: Tensor | None = None) -> tuple[Tensor, Tensor]:
    rows, width = keys.shape
    tokens = rows if position is None else min(int(position) + 1, rows)
    kv = torch.empty(tokens, 2, width, dtype=q.dtype, device=q.device)
    for matrix, numbers in zip((keys, values), kv.unbind(1), strict=True):
        if isinstance(matrix, Rounded):
            widen(matrix.rows(0, tokens), numbers)
        else:
            numbers.copy_(matrix[:tokens])
    return fused_attention(q, kv.unflatten(2, (-1, q.shape[2])), causal=False)


def rotate(qk: Tensor, angles: rope.Angles, norms: HeadNorms | None) -> None:
    if norms:
        for heads, weight in zip(qk.tensor_split([norms.query_heads], 1), (norms.queries, norms.keys), strict=True):
            heads.copy_(F.rms_norm(heads, weight.shape, weight, norms.eps))
    rope.rotate(qk, angles, in_place=True)
