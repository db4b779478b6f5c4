"""One call of transformers' attention interface, done in parts by `Attention`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..attention import Attention
from ..kernels import MOST_FLASH_SIZE, fused_attention
from ..kv_layout import KVShape
from ..outline import SCORES, UNPACKED_KEYS

Heads = tuple[int, int]  # how many, and their size


@dataclass(frozen=True)
class Call:
    """What the survey saw of one. Each step makes the same calls in the same order."""

    heads: int
    size: int  # of a head as a kernel takes it: that of queries or of values, padded
    kv_heads: int
    window: int | None
    is_soft_capped: bool
    has_sinks: bool
    attended: tuple[Heads, Heads]  # the keys and the values
    latent: tuple[Heads, Heads] | None  # what is cached in their place, for the module's `expand_kv` to turn into them
    layer: int | None  # of transformers' cache, where ours takes its place. Otherwise the call brings all its KV

    @property
    def given(self) -> tuple[Heads, Heads]:
        return self.latent or self.attended

    @property
    def is_packed(self) -> bool:
        """Whether what we get must be taken apart, or padded, for a kernel."""
        return self.latent is not None or set(self.given) != {(self.kv_heads, self.size)}

    @property
    def stored_as(self) -> KVShape:
        """With no layers. Keys and values of two shapes are laid end to end, and stored as two halves of one head."""
        keys, values = self.given
        heads, size = keys if keys == values else (1, math.ceil((math.prod(keys) + math.prod(values)) / 2))
        is_plain = not (self.is_packed or self.is_soft_capped or self.has_sinks or self.size > MOST_FLASH_SIZE)
        return KVShape(self.heads, heads, size, (), is_plain)

    def pack(self, keys: Tensor, values: Tensor) -> Tensor:
        """Each [1, heads, n, size] -> [n, 2, kv_heads, head_size], as it is stored."""
        parts = keys[0].transpose(0, 1), values[0].transpose(0, 1)
        if self.given[0] == self.given[1]:
            return torch.stack(parts, 1)
        joined = torch.cat([each.flatten(1) for each in parts], 1)
        return _padded(joined, 2 * self.stored_as.head_size).unflatten(1, (2, 1, -1))

    def unpack(self, module: Any, stored: Tensor) -> Tensor:
        """-> [n, 2, kv_heads, size], as a kernel takes it."""
        numbers, first = stored.flatten(1), math.prod(self.given[0])
        parts = numbers[:, :first], numbers[:, first : first + math.prod(self.given[1])]
        keys, values = (
            part.unflatten(1, heads).transpose(0, 1)[None] for part, heads in zip(parts, self.given, strict=True)
        )
        if self.latent:
            keys, values = module.expand_kv(keys, values)
        kv = stored.new_zeros(len(stored), 2, self.kv_heads, self.size)
        for half, part in zip(kv.unbind(1), (keys, values), strict=True):
            half[..., : part.shape[3]] = part[0].transpose(0, 1)
        return kv

    def queries(self, queries: Tensor, scaling: float | None) -> Tensor:
        """[1, heads, n, any size] -> [n, heads, size], scaled for kernels that divide by the root of that size."""
        factor = (scaling or queries.shape[3] ** -0.5) * self.size**0.5
        padded = _padded(queries[0].transpose(0, 1), self.size).contiguous()
        return padded if math.isclose(factor, 1) else padded * factor


def _padded(tensor: Tensor, size: int) -> Tensor:
    return tensor if tensor.shape[-1] == size else F.pad(tensor, (0, size - tensor.shape[-1]))


class AnyAttention(Attention):
    """With KV that must be unpacked, a cap on the scores, or sinks."""

    def __init__(
        self,
        q: Tensor,
        first_position: int,
        window: int | None,
        *,
        unpack: Callable[[Tensor], Tensor] | None,
        cap: float | None,
        sinks: Tensor | None,
    ) -> None:
        super().__init__(q, first_position, window)
        self._unpack, self._cap, self._sinks = unpack, cap, sinks

    def _most_keys(self, kv: Tensor) -> int:
        return min(super()._most_keys(kv), UNPACKED_KEYS) if self._unpack or self._cap else super()._most_keys(kv)

    def _attend(self, q: Tensor, kv: Tensor, causal: bool, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        kv = self._unpack(kv) if self._unpack else kv
        return _soft_capped(q, kv, causal, bias, self._cap) if self._cap else fused_attention(q, kv, causal, bias)

    def result(self) -> Tensor:
        if self._sinks is not None:  # one more key for each head, whose value is 0
            self.merge(self.q.new_zeros((), dtype=torch.float32), self._sinks.float())
        return super().result()


def _soft_capped(q: Tensor, kv: Tensor, causal: bool, bias: Tensor | None, cap: float) -> tuple[Tensor, Tensor]:
    """As `fused_attention`. No fused kernel of PyTorch's takes a cap, so the scores are made a few rows at a time."""
    (n, heads, size), (m, _, kv_heads, _) = q.shape, kv.shape
    keys, values = kv.permute(1, 2, 0, 3).unbind()  # [kv_heads, m, size]
    out, lse = torch.empty_like(q), q.new_empty(n, heads, dtype=torch.float32)
    step = max(SCORES // (heads * m), 1)
    for top in range(0, n, step):
        rows = slice(top, min(top + step, n))
        count = rows.stop - top
        grouped = q[rows].transpose(0, 1).reshape(kv_heads, -1, size)
        scores = (grouped @ keys.mT).float().view(heads, count, m).mul_(size**-0.5 / cap).tanh_().mul_(cap)
        if causal:
            scores += scores.new_full((count, m), -torch.inf).triu_(m - n + top + 1)
        if bias is not None:
            scores += bias[rows]
        total = scores.logsumexp(-1, keepdim=True)
        shares = scores.sub_(total).exp_().to(q.dtype).view(kv_heads, -1, m)
        out[rows], lse[rows] = (shares @ values).view(heads, count, size).transpose(0, 1), total[..., 0].T
    return out, lse
