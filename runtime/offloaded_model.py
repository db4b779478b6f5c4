"""A model that keeps its first layers on the card and prefetches the others from pinned host memory.

The embedding is looked up on the host, and the output head passes through the layers' ring in pieces.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .checkpoint import Weights
from .layer import Layer
from .model import Model
from .pinned import host_tensor
from .ring import Copier, Prefetch, Ring
from .sizing import WEIGHT_SLOTS
from .tensor_index import EMBEDDING, HEAD

_ALIGNMENT = 128  # elements between weights in a packed layer, so that each is as aligned as a tensor of its own
_EMBED_TOKENS = 4096  # looked up at a time, which bounds the host's temporary


class OffloadedModel(Model):
    def __init__(
        self, config: Any, weights: Weights, device: torch.device, dtype: torch.dtype, num_gpu_layers: int
    ) -> None:
        self._num_gpu_layers = num_gpu_layers
        super().__init__(config, weights, device, dtype)

    def _load(self, weights: Weights) -> None:
        shapes = self.architecture
        self._offsets, packed = {}, 0
        for name, dims in shapes.layer_shapes().items():
            self._offsets[name] = packed
            packed += math.ceil(math.prod(dims) / _ALIGNMENT) * _ALIGNMENT
        self._head_rows = packed // shapes.hidden

        staying = min(self._num_gpu_layers, shapes.layers)
        self._layers = [self._load_layer(weights, index) for index in range(staying)]
        self._packed = host_tensor(self, (shapes.layers - staying, packed), self.dtype, self.device)
        for index, row in enumerate(self._packed, staying):
            for name, tensor in self._unpack(row).items():
                weights.fill(tensor, name, index)
        names = (EMBEDDING,) if shapes.tied_head else (EMBEDDING, HEAD)
        tables = host_tensor(self, (len(names), shapes.vocabulary, shapes.hidden), self.dtype, self.device)
        for name, table in zip(names, tables, strict=True):
            weights.fill(table, name, None)
        self._embedding, self._head = tables[0], tables[-1]
        self.host_bytes = self._packed.nbytes + tables.nbytes

        buffers = (torch.empty(packed, dtype=self.dtype, device=self.device) for _ in range(WEIGHT_SLOTS))
        self._ring = Ring(buffers, Copier(self.device, self.traffic))

    def _unpack(self, packed: Tensor) -> dict[str, Tensor]:
        shapes = self.architecture.layer_shapes().items()
        return {name: packed[self._offsets[name] :][: math.prod(dims)].view(dims) for name, dims in shapes}

    def embed(self, ids: Tensor) -> Tensor:
        hidden = torch.empty(len(ids), self.architecture.hidden, dtype=self.dtype, device=self.device)
        for rows, part in zip(hidden.split(_EMBED_TOKENS), ids.cpu().split(_EMBED_TOKENS), strict=True):
            rows.copy_(F.embedding(part, self._embedding), non_blocking=True)
        self.traffic.h2d_bytes += hidden.nbytes
        return hidden

    def layers(self) -> Iterator[Layer]:
        prefetch = Prefetch(self._ring, self._packed)
        yield from self._layers
        for _ in range(len(self._packed)):
            with prefetch.take() as packed:
                yield Layer(self.architecture, **self._unpack(packed))

    def _apply_head(self, normed: Tensor) -> Tensor:
        logits = normed.new_empty(self.architecture.vocabulary)
        prefetch = Prefetch(self._ring, (rows.flatten() for rows in self._head.split(self._head_rows)))
        for part in logits.split(self._head_rows):
            with prefetch.take() as rows:
                torch.mm(normed, rows.view(len(part), -1).T, out=part[None])
        return logits
