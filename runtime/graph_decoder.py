"""Decodes a token from CUDA graphs. The token and its position are tensors on the card, so one capture serves all.

A token is one graph, but for the layers that need the host: those with KV or experts there. Every product is a Triton
kernel. cuBLAS would tie the graph to a workspace that PyTorch, or any other library in the process, may free.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .experts import Experts
from .graphs import Graphs, OnHost
from .kv_cache import KVCache
from .layer import after_attention, before_attention
from .model import Model
from .rope import Angles
from .rounding.choice import Sample, random_numbers
from .rounding.rounded import HeadNorms, Kernels

_SAMPLE_ROWS = 24


class GraphDecoder:
    """Make it while the cache is empty: it writes to the first place."""

    def __init__(self, model: Model, cache: KVCache, kernels: Kernels) -> None:
        self._model, self._cache, self._kernels = model, cache, kernels
        self._token = torch.zeros(1, dtype=torch.long, device=model.device)
        self._position = torch.zeros_like(self._token)
        self.graphs = Graphs(model.device, self._run)

    def decode(self, token: Tensor) -> Tensor:
        """Appends token [1], and returns the logits after it."""
        self._token.copy_(token, non_blocking=True)
        self._position.fill_(self._cache.length)
        with self._cache.step(1):
            return self.graphs.replay().clone()

    def _run(self, on_host: OnHost) -> Tensor:
        model, cache, kernels = self._model, self._cache, self._kernels
        angles, x = model.angles(self._position), model.embed(self._token)
        for index, layer in enumerate(model.layers()):
            experts = _ExpertsInGraph(layer.experts, kernels, on_host) if isinstance(layer.experts, Experts) else None
            fused = replace(layer, fused=kernels, experts=experts)
            qkv = before_attention(fused, x, angles[index])
            if cache.is_resident(index):
                attended = cache.attend_at(self._position, index, qkv, kernels)
            else:
                attended = qkv[:, : model.architecture.heads].flatten(1)  # it takes the place of the queries
                on_host(functools.partial(_attend, attended, cache, index, *layer.split(qkv)))
            after_attention(fused, x, attended)
        return model.logits(x, kernels)


def _attend(out: Tensor, cache: KVCache, index: int, q: Tensor, kv: Tensor) -> None:
    out.copy_(cache.attend(index, q, kv))


@dataclass(frozen=True)
class _ExpertsInGraph:
    experts: Experts
    kernels: Kernels
    on_host: OnHost

    def mix(self, x: Tensor, router_logits: Tensor) -> Tensor:
        experts, kernels = self.experts, self.kernels
        chosen, shares = experts.route(router_logits)
        if not experts.are_evenly_spaced:
            total = torch.zeros_like(x)
            self.on_host(lambda: total.copy_(experts.apply(x, chosen, shares)))
            return total
        gate_up, down = ([weights[name] for weights in experts.resident] for name in ("gate_up", "down"))
        inner = kernels.gated(kernels.expert_product(x.expand(chosen.shape[1], -1), gate_up, chosen[0]), "silu")
        return (kernels.expert_product(inner, down, chosen[0]) * shares.T).sum(0, keepdim=True).to(x.dtype)


def token_sample(model: Model, cache: KVCache) -> Sample:
    """A little of each kind of work in a token, at this model's sizes."""
    shapes, random = model.architecture, functools.partial(random_numbers, dtype=model.dtype, device=model.device)

    def sample(kernels: Kernels) -> Tensor:
        weights = random(2, _SAMPLE_ROWS, shapes.hidden)
        x = weights[0, :2].flip(1) / shapes.hidden**0.5
        results = [kernels.gated(kernels.product(x, weights[0]), shapes.activation)]
        if shapes.mixture:
            results.append(kernels.expert_product(x, weights.unbind(), torch.tensor([1, 0], device=model.device)))
        qk, (cos, sin) = random(1, 2, shapes.head_size), random(2, 1, shapes.head_size // 2).tanh()
        of_queries, of_keys = random(2, shapes.head_size)
        norms = HeadNorms(1, of_queries, of_keys, shapes.norm_eps) if shapes.qk_norm else None
        kernels.rotate(qk, Angles.of(cos, sin), norms)
        return torch.cat([each.flatten() for each in (*results, qk, cache.format.sample(kernels))])

    return sample
