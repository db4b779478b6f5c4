"""The arithmetic of one decoder layer. Every schedule calls this, on a chunk or on a whole sequence."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from .architecture import Architecture
from .linear import gated, is_packed, linear
from .rope import Angles, rotate
from .rounding.rounded import HeadNorms, Kernels, Matrix

_CPU_MLP_ROWS = 1024


class Mixer(Protocol):
    def mix(self, x: Tensor, router_logits: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Layer:
    """One layer's weights; `Architecture.layer_shapes` has their shapes."""

    shapes: Architecture
    qkv: Matrix
    out: Matrix
    attention_norm: Tensor
    mlp_norm: Tensor
    gate_up: Matrix | None = None
    down: Matrix | None = None
    router: Tensor | None = None  # a mixture has this and experts, in place of the two above
    experts: Mixer | None = None
    qkv_bias: Tensor | None = None
    out_bias: Tensor | None = None
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    out_norm: Tensor | None = None  # Gemma norms what each half of a layer adds
    down_norm: Tensor | None = None
    fused: Kernels | None = None  # for one token in a graph: these do its products, and each run of small operators

    def norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, self.shapes.norm_eps)

    def project(self, normed: Tensor) -> Tensor:
        """[n, hidden] -> [n, heads + 2 * kv_heads, size]: queries, keys, values."""
        heads, kv_heads = self.shapes.heads, self.shapes.kv_heads
        qkv = self._heads(normed)
        if self.q_norm is not None and self.k_norm is not None:
            qkv[:, :heads] = self.norm(qkv[:, :heads], self.q_norm)
            qkv[:, heads:-kv_heads] = self.norm(qkv[:, heads:-kv_heads], self.k_norm)
        return qkv

    def rotated(self, normed: Tensor, angles: Angles) -> Tensor:
        """`project`, with queries and keys rotated."""
        shapes = self.shapes
        if self.fused is None:
            qkv = self.project(normed)
            rotate(qkv[:, : -shapes.kv_heads], angles, in_place=True)
            return qkv
        qkv, norms = self._heads(normed), None
        if self.q_norm is not None and self.k_norm is not None:
            norms = HeadNorms(shapes.heads, self.q_norm, self.k_norm, shapes.norm_eps)
        self.fused.rotate(qkv[:, : -shapes.kv_heads], angles, norms)
        return qkv

    def _heads(self, normed: Tensor) -> Tensor:
        return self._linear(normed, self.qkv, self.qkv_bias).unflatten(1, (-1, self.shapes.head_size))

    def _linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None, add_to: Tensor | None = None) -> Tensor:
        return (self.fused.product if self.fused else linear)(x, weight, bias, add_to)

    def split(self, qkv: Tensor) -> tuple[Tensor, Tensor]:
        """Views: q [n, heads, size] and kv [n, 2, kv_heads, size]."""
        return qkv[:, : self.shapes.heads], qkv[:, self.shapes.heads :].unflatten(1, (2, -1))

    def output(self, attended: Tensor, add_to: Tensor | None = None) -> Tensor:
        return self._leave(attended, self.out, self.out_bias, self.out_norm, add_to)

    def mlp(self, normed: Tensor, add_to: Tensor | None = None) -> Tensor:
        if self.experts is not None and self.router is not None:
            mixed = self.experts.mix(normed, self._linear(normed, self.router))
            return mixed if add_to is None else add_to.add_(mixed)
        assert self.gate_up is not None and self.down is not None
        middle = self.fused.gated if self.fused else gated
        inner = middle(self._linear(normed, self.gate_up, self.gate_up_bias), self.shapes.activation)
        return self._leave(inner, self.down, self.down_bias, self.down_norm, add_to)

    def _leave(
        self, x: Tensor, weight: Matrix, bias: Tensor | None, norm: Tensor | None, add_to: Tensor | None
    ) -> Tensor:
        """The last product of either half."""
        if norm is None:
            return self._linear(x, weight, bias, add_to)
        normed = self.norm(self._linear(x, weight, bias), norm)
        return normed if add_to is None else add_to.add_(normed)


def before_attention(layer: Layer, x: Tensor, angles: Angles) -> Tensor:
    """x [n, hidden] -> qkv, with queries and keys rotated."""
    return layer.rotated(layer.norm(x, layer.attention_norm), angles)


def after_attention(layer: Layer, x: Tensor, attended: Tensor) -> None:
    """Adds the rest of the layer to x, in place."""
    layer.output(attended, add_to=x)
    # On the CPU a large temporary costs fresh pages from the kernel every time, and falls out of the cache.
    for rows in x.split(_CPU_MLP_ROWS) if is_packed(layer.gate_up) else (x,):
        layer.mlp(layer.norm(rows, layer.mlp_norm), add_to=rows)


class Halves(NamedTuple):
    """The two functions above, as they are or compiled. Attention, between them, is one fused kernel already."""

    before_attention: Callable[[Layer, Tensor, Angles], Tensor] = before_attention
    after_attention: Callable[[Layer, Tensor, Tensor], None] = after_attention

    @classmethod
    def compiled(cls) -> Halves:
        return cls(torch.compile(before_attention, fullgraph=True), torch.compile(after_attention, fullgraph=True))
