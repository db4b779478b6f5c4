"""Causal attention over keys that arrive in parts. Parts are merged by their log-sum-exp, in fp32."""

from __future__ import annotations

import torch
from torch import Tensor

from .kernels import fused_attention, most_keys

_MASKED_ROWS = 512  # queries a call where a sliding window needs an explicit mask


class Attention:
    def __init__(self, q: Tensor, first_position: int, window: int | None) -> None:
        self.q = q  # [n, heads, size]
        self._start, self._stop = first_position, first_position + len(q)
        self._window = window or self._stop
        self._parts: tuple[Tensor, Tensor] | None = None  # output and log-sum-exp so far

    def add(self, kv: Tensor, first_position: int) -> None:
        """A run of keys that either ends before the first query, or ends with the queries' own."""
        if (unseen := self._start - self._window + 1 - first_position) > 0:
            kv, first_position = kv[unseen:], first_position + unseen
        n, m = len(self.q), len(kv)
        if m == 0:
            return
        if first_position < self._stop - self._window:
            self._add_masked(kv, first_position)
            return
        causal = n > 1 and first_position + m > self._start
        if causal and m > n and (not kv.is_cuda or m > self._most_keys(kv)):
            self.add(kv[:-n], first_position)
            kv = kv[-n:]
        for part in (kv,) if causal else kv.split(self._most_keys(kv)):
            self.merge(*self._attend(self.q, part, causal))

    def _most_keys(self, kv: Tensor) -> int:
        return most_keys(kv)

    def _attend(self, q: Tensor, kv: Tensor, causal: bool, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return fused_attention(q, kv, causal, bias)

    def _add_masked(self, kv: Tensor, first: int) -> None:
        end, window = first + len(kv), self._window
        last_query = min(self._stop, end + window - 1)  # later ones see none of these keys
        for top in range(self._start, last_query, _MASKED_ROWS):
            bottom = min(top + _MASKED_ROWS, last_query)
            left, right = max(first, top - window + 1), min(end, bottom)
            padded = -(-(right - left) // 16) * 16  # the CUDA kernel wants aligned rows
            hidden = kv.new_full((bottom - top, padded), -torch.inf)
            bias = hidden.triu(top - left + 1).add_(hidden.tril_(top - left - window))[:, : right - left]
            rows = slice(top - self._start, bottom - self._start)
            self.merge(*self._attend(self.q[rows], kv[left - first : right - first], False, bias), rows)

    def merge(self, out: Tensor, lse: Tensor, rows: slice | None = None) -> None:
        """Adds attention over some keys, for all queries or for these rows of them."""
        if self._parts is None:
            if rows is None:
                self._parts = out, lse
                return
            self._parts = lse.new_zeros(self.q.shape), lse.new_full(self.q.shape[:2], -torch.inf)
        total, total_lse = self._parts = self._parts[0].float(), self._parts[1]
        if rows is not None:
            total, total_lse = total[rows], total_lse[rows]
        total.lerp_(out.float(), (lse - total_lse).sigmoid_().unsqueeze(-1))
        torch.logaddexp(total_lse, lse, out=total_lse)

    def result(self) -> Tensor:
        """[n, heads * size]"""
        assert self._parts is not None, "every query sees at least its own key"
        return self._parts[0].to(self.q.dtype).flatten(1)


def attend(q: Tensor, kv: Tensor, window: int | None) -> Tensor:
    """The whole of it, where `kv` is the sequence so far and `q` its last tokens."""
    attention = Attention(q, len(kv) - len(q), window)
    attention.add(kv, 0)
    return attention.result()
