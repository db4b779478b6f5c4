"""A model that keeps its first layers on the card and prefetches the others from pinned host memory.

The embedding is looked up on the host, and the output head passes through the layers' ring in pieces.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .checkpoint import Weights
from .layer import Layer
from .model import Model
from .ring import Prefetch, Ring
from .sizing import WEIGHT_SLOTS
from .stored_names import EMBEDDING, HEAD, Key

_EMBED_TOKENS = 4096  # looked up at a time, which bounds the host's temporary


class OffloadedModel(Model):
    @property
    def can_be_captured(self) -> bool:
        """Each token waits far longer for the copies of weights than for the host."""
        return False

    def _load(self, weights: Weights) -> None:
        shapes, staying, layer_bytes = self.architecture, self.placement.num_gpu_layers or 0, self._packing.nbytes
        row_bytes = shapes.hidden * self.dtype.itemsize

        self._layers = [self._load_layer(weights, index) for index in range(staying)]
        self._packed = self.host_rows([layer_bytes] * (shapes.layers - staying))
        for index, row in enumerate(self._packed, staying):
            self._packing.fill(row, weights, index)
        names = (EMBEDDING,) if shapes.tied_head else (EMBEDDING, HEAD)
        rows = self.host_rows([shapes.vocabulary * row_bytes] * len(names))
        tables = [row.view(self.dtype).view(shapes.vocabulary, shapes.hidden) for row in rows]
        for name, table in zip(names, tables, strict=True):
            weights.fill(table, Key(name))
        self._embedding, self._head = tables[0], tables[-1]
        self._ring = self.ring_of(WEIGHT_SLOTS, layer_bytes)

    def _look_up(self, ids: Tensor, out: Tensor) -> None:
        for rows, part in zip(out.split(_EMBED_TOKENS), ids.cpu().split(_EMBED_TOKENS), strict=True):
            rows.copy_(F.embedding(part, self._embedding), non_blocking=True)
        self.traffic.h2d_bytes += out.nbytes

    def layers(self) -> Iterator[Layer]:
        prefetch = Prefetch(self._ring, self._packed)
        yield from self._layers
        for index in range(len(self._layers), self.architecture.layers):
            with prefetch.take() as packed:
                yield self._layer(index, self._packing.views(packed))

    def _apply_head(self, normed: Tensor) -> Tensor:
        return head_in_pieces(normed, self._head, self._ring)[0]


def head_in_pieces(x: Tensor, head: Tensor, ring: Ring) -> Tensor:
    """x [n, hidden] by a head [vocabulary, hidden] that is on the host, and passes through the ring."""
    rows = len(ring.slots[0].buffer) // head[0].nbytes
    logits = x.new_empty(len(x), len(head))
    prefetch = Prefetch(ring, (piece.flatten().view(torch.uint8) for piece in head.split(rows)))
    for part in logits.split(rows, 1):
        with prefetch.take() as piece:
            torch.mm(x, piece.view(head.dtype).view(part.shape[1], -1).T, out=part)
    return logits
