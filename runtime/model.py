"""A model whose weights are all on its device."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .architecture import Architecture
from .checkpoint import Weights
from .layer import Layer
from .linear import pack, table_linear, unpack
from .ring import Traffic
from .rope import Rope
from .tensor_index import EMBEDDING, FINAL_NORM, HEAD


class Model:
    host_bytes = 0

    def __init__(self, config: Any, weights: Weights, device: torch.device, dtype: torch.dtype) -> None:
        self.architecture = shapes = Architecture.from_config(config.to_dict())
        self.device, self.dtype = device, dtype
        self.traffic = Traffic()  # KV and weights that cross to or from the host after loading
        self.rope = Rope(config, shapes.head_size, device)
        self._load(weights)
        self._final_norm = self._on_device(weights, FINAL_NORM, None, (shapes.hidden,))

    def _load(self, weights: Weights) -> None:
        shapes = self.architecture
        table = shapes.vocabulary, shapes.hidden
        self._embedding = self._on_device(weights, EMBEDDING, None, table)
        self._layers = [self._load_layer(weights, index) for index in range(shapes.layers)]
        self._head = self._embedding if shapes.tied_head else self._on_device(weights, HEAD, None, table)

    def _load_layer(self, weights: Weights, index: int) -> Layer:
        shapes = self.architecture.layer_shapes().items()
        return Layer(
            self.architecture, **{name: pack(self._on_device(weights, name, index, dims)) for name, dims in shapes}
        )

    def _on_device(self, weights: Weights, name: str, layer: int | None, shape: tuple[int, ...]) -> Tensor:
        tensor = torch.empty(shape, dtype=self.dtype, device=self.device)
        weights.fill(tensor, name, layer)
        return tensor

    def unpack_weights(self) -> None:
        """torch.compile cannot take weights in oneDNN's layout."""
        for index, layer in enumerate(self._layers):
            plain = {name: unpack(getattr(layer, name)) for name in self.architecture.layer_shapes()}
            self._layers[index] = replace(layer, **plain)

    def embed(self, ids: Tensor) -> Tensor:
        """[n] -> [n, hidden]"""
        return F.embedding(ids.to(self.device, non_blocking=True), self._embedding)

    def layers(self) -> Iterator[Layer]:
        """Each layer is good until the next is asked for."""
        return iter(self._layers)

    def logits(self, hidden: Tensor) -> Tensor:
        """[1, hidden] -> [vocabulary]"""
        return self._apply_head(
            F.rms_norm(hidden, self._final_norm.shape, self._final_norm, self.architecture.norm_eps)
        )

    def _apply_head(self, normed: Tensor) -> Tensor:
        return table_linear(normed, self._head)[0]
