"""Each Triton kernel's reference in plain PyTorch. `rounded.Kernels` says what they compute."""

from __future__ import annotations

import torch
from torch import Tensor

from ..kernels import fused_attention
from ..linear import linear
from .rounded import Rounded


def assign(matrix: Rounded, numbers: Tensor) -> None:
    matrix.assign(numbers)


def widen(matrix: Rounded, out: Tensor) -> Tensor:
    if matrix.rounding.bits == 8:
        out.copy_(matrix.codes)
    else:
        out[:, ::2], out[:, 1::2] = matrix.codes & 15, matrix.codes >> 4
    groups = out.unflatten(1, (matrix.scales.shape[1], -1))
    groups.sub_(matrix.rounding.zero or 0 if matrix.zeros is None else matrix.zeros[..., None])
    groups.mul_(matrix.scales[..., None])
    return out


def product(x: Tensor, weight: Rounded, bias: Tensor | None, add_to: Tensor | None) -> Tensor:
    return linear(x, widen(weight, x.new_empty(weight.shape)), bias, add_to)


def attend(q: Tensor, keys: Rounded, values: Rounded) -> tuple[Tensor, Tensor]:
    tokens, width = keys.shape
    kv = torch.empty(tokens, 2, width, dtype=q.dtype, device=q.device)
    widen(keys, kv[:, 0])
    widen(values, kv[:, 1])
    return fused_attention(q, kv.unflatten(2, (-1, q.shape[2])), causal=False)
