"""One layer's mixture of experts. The first stay on the card, and the others are fetched when a token picks them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .architecture import Mixture
from .linear import gated, linear
from .packing import Packing
from .ring import Prefetch, Ring


@dataclass
class Experts:
    mixture: Mixture
    packing: Packing
    resident: list[dict[str, Any]]  # the weights of each
    on_host: Tensor  # [experts, bytes]
    ring: Ring  # all layers share it
    routes_evenly: bool  # on a device that computes no values, where the router's choice cannot be read
    _routed_tokens: int = 0  # so that even routing goes on where it stopped

    def mix(self, x: Tensor, router_logits: Tensor) -> Tensor:
        """x [n, hidden] and [n, experts] -> the sum over each token's chosen experts, by their shares."""
        shares, chosen = router_logits.softmax(-1, torch.float32).topk(self.mixture.chosen)  # [n, chosen]
        if self.mixture.normalised:
            shares /= shares.sum(-1, keepdim=True)
        shares, picks = shares.to(x.dtype).view(-1, 1), self._read(chosen).flatten()
        order = picks.argsort(stable=True)  # by expert, so those on the card work while the others are on their way
        used, counts = picks[order].unique_consecutive(return_counts=True)
        experts, total = self._weights_of(used.tolist()), torch.zeros_like(x)
        if len(x) == 1:  # nothing to gather
            for weights, pick in zip(experts, order.tolist(), strict=True):
                total.addcmul_(_expert(x, weights), shares[pick])
            return total
        order = order.to(x.device, non_blocking=True)
        tokens, shares = (each.split(counts.tolist()) for each in (order // self.mixture.chosen, shares[order]))
        for weights, rows, share in zip(experts, tokens, shares, strict=True):
            total.index_add_(0, rows, _expert(x.index_select(0, rows), weights).mul_(share))
        return total

    def _read(self, chosen: Tensor) -> Tensor:
        """On the host, which waits for it."""
        chosen = chosen.cpu()
        if not self.routes_evenly:
            return chosen
        experts, count = self.mixture.experts, self.mixture.chosen
        tokens = torch.arange(len(chosen), device="cpu") + self._routed_tokens
        self._routed_tokens += len(chosen)
        return (tokens[:, None] + torch.arange(count, device="cpu") * experts // count) % experts

    def _weights_of(self, used: list[int]) -> Iterator[dict[str, Any]]:
        """`used` rises. Each expert's weights are good until the next are asked for."""
        staying = len(self.resident)
        prefetch = Prefetch(self.ring, (self.on_host[expert - staying] for expert in used if expert >= staying))
        for expert in used:
            if expert < staying:
                yield self.resident[expert]
            else:
                with prefetch.take() as memory:
                    yield self.packing.views(memory)


def _expert(x: Tensor, weights: dict[str, Any]) -> Tensor:
    return linear(gated(linear(x, weights["gate_up"]), "silu"), weights["down"])
