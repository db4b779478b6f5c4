"""PyTorch's fused attention operators behind one signature. None of them builds the score matrix.

They are called directly: `F.scaled_dot_product_attention` hides the log-sum-exp, aligns its causal mask to the
top left, and can fall to a kernel that does build the matrix.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

aten: Any = torch.ops.aten
_NO_MASK, _CAUSAL_LOWER_RIGHT = 0, 2
MOST_FLASH_SIZE = 256  # of a head


def most_keys(kv: Tensor) -> int:
    """In one call. The efficient kernel finds a key's elements by a 32-bit offset."""
    return (2**31 - 1) // max(kv.stride(0), 1) if kv.is_cuda else len(kv)


def fused_attention(q: Tensor, kv: Tensor, causal: bool, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """q [n, heads, size], kv [m, 2, kv_heads, size], bias [n, m] -> output like q, and log-sum-exp [n, heads].

    If causal, the last query sees every key. On the CPU that needs n == m.
    """
    if not q.is_cuda:
        return _cpu(q, kv, causal, bias)
    if bias is None and q.dtype != torch.float32 and q.shape[2] <= MOST_FLASH_SIZE and _has_flash(q.device):
        return _flash(q, kv, causal)
    return _efficient(q, kv, causal, bias)


@functools.cache
def _has_flash(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


def _flash(q: Tensor, kv: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    k, v = kv.permute(1, 2, 0, 3).split(1)  # [1, kv_heads, m, size]
    out, lse, *_ = aten._scaled_dot_product_flash_attention.default(q.transpose(0, 1)[None], k, v, 0.0, causal)
    return out[0].transpose(0, 1), lse[0].T


def _efficient(q: Tensor, kv: Tensor, causal: bool, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    # This kernel has no grouped heads. So each KV head is a batch entry, which its group shares by a stride of 0.
    (n, heads, _), (m, _, kv_heads, size) = q.shape, kv.shape
    if m > most_keys(kv):
        raise ValueError(f"a chunk or a sliding window of over {most_keys(kv):,} tokens is too long for this card")
    group = heads // kv_heads
    grouped = q.unflatten(1, (kv_heads, group)).transpose(0, 1)  # [kv_heads, n, group, size]
    k, v = kv.permute(1, 2, 0, 3).unsqueeze(3).expand(2, kv_heads, m, group, size).unbind()
    bias = None if bias is None else bias.expand(kv_heads, group, n, m)
    mask = _CAUSAL_LOWER_RIGHT if causal else _NO_MASK
    out, lse, *_ = aten._efficient_attention_forward.default(grouped, k, v, bias, *[None] * 4, 0.0, mask, True)
    return out.transpose(0, 1).flatten(1, 2), lse[..., :n].flatten(0, 1).T


def _cpu(q: Tensor, kv: Tensor, causal: bool, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    kernel = aten._scaled_dot_product_flash_attention_for_cpu.default
    k, v = kv.permute(1, 2, 0, 3).split(1)
    if not causal and bias is None:  # a group's heads go in as rows of one head, so that its KV is read once
        n, heads, size = q.shape
        out, lse = kernel(q.transpose(0, 1).reshape(1, k.shape[1], -1, size), k, v)
        return out.reshape(heads, n, size).transpose(0, 1), lse.reshape(heads, n).T
    out, lse = kernel(q.transpose(0, 1)[None], k, v, 0.0, causal, attn_mask=bias)
    return out[0].transpose(0, 1), lse[0].T
