"""One layer's mixture of experts. The first stay on the card, and the others are fetched when a token picks them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .architecture import Mixture
from .checkpoint import Weights
from .holder import Holder
from .linear import gated, linear
from .packing import Packing
from .ring import Prefetch, Ring
from .values import computes_values

Expert = Callable[[Tensor, dict[str, Any]], Tensor]  # some tokens [n, hidden] and its weights -> [n, hidden]


def _gated_mlp(x: Tensor, weights: dict[str, Any]) -> Tensor:
    return linear(gated(linear(x, weights["gate_up"]), "silu"), weights["down"])


@dataclass
class Experts:
    mixture: Mixture
    packing: Packing
    resident: list[dict[str, Any]]  # the weights of each
    on_host: Tensor  # [experts, bytes]
    ring: Ring  # all layers share it
    routes_evenly: bool  # on a device that computes no values, where the router's choice cannot be read
    expert: Expert = _gated_mlp
    _routed_tokens: int = 0  # so that even routing goes on where it stopped

    @property
    def are_evenly_spaced(self) -> bool:
        """Whether a kernel can find all that it needs of any expert on the card, from its number alone."""
        rounding = self.packing.weight_format.rounding
        return not len(self.on_host) and not (rounding and rounding.is_reordered)

    def mix(self, x: Tensor, router_logits: Tensor) -> Tensor:
        """x [n, hidden] and [n, experts] -> the sum over each token's chosen experts, by their shares."""
        return self.apply(x, *self.route(router_logits))

    def route(self, router_logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts and their shares, both [n, chosen]."""
        shares, chosen = router_logits.softmax(-1, torch.float32).topk(self.mixture.chosen)
        if self.mixture.normalised:
            shares /= shares.sum(-1, keepdim=True)
        return chosen, shares

    def apply(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        shares, picks = shares.to(x.dtype).reshape(-1, 1), self._read(chosen).flatten()
        order = picks.argsort(stable=True)  # by expert, so those on the card work while the others are on their way
        used, counts = picks[order].unique_consecutive(return_counts=True)
        experts, total = self._weights_of(used.tolist()), torch.zeros_like(x)
        if len(x) == 1 and len(used) == len(picks):  # nothing to gather, unless a router has picked an expert twice
            for weights, pick in zip(experts, order.tolist(), strict=True):
                total.addcmul_(self.expert(x, weights), shares[pick])
            return total
        order = order.to(x.device, non_blocking=True)
        tokens, parts = (each.split(counts.tolist()) for each in (order // self.mixture.chosen, shares[order]))
        for weights, rows, share in zip(experts, tokens, parts, strict=True):
            total.index_add_(0, rows, self.expert(x.index_select(0, rows), weights).mul_(share))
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


def load_experts(
    holder: Holder, mixture: Mixture, packing: Packing, weights: Weights, layers: int, staying: int
) -> list[Experts]:
    """For each layer. The first `staying` of its experts go to the card."""
    away = mixture.experts - staying
    ring = holder.ring_of(mixture.slots if away else 0, packing.nbytes)
    # A virtual GPU that computes small tensors also supplies a routing, and tries an uneven one.
    routes_evenly, found = not computes_values(holder.device, count=1), []
    for index, row in enumerate(holder.host_rows([away * packing.nbytes] * layers)):
        on_card = holder.device_bytes(staying * packing.nbytes).view(staying, packing.nbytes)
        on_host = row.view(away, packing.nbytes)
        loaded = [packing.fill(each, weights, index, expert) for expert, each in enumerate((*on_card, *on_host))]
        found.append(Experts(mixture, packing, loaded[:staying], on_host, ring, routes_evenly))
    return found
