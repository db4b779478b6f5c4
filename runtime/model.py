"""A model whose weights are all on its device, but for experts that are left on the host."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .architecture import Architecture
from .checkpoint import Weights
from .experts import Experts, load_experts
from .holder import Holder
from .layer import Layer
from .linear import is_packed, pack, table_linear
from .packing import Packing
from .rope import Angles, ropes_of
from .rounding.choice import weight_sample
from .rounding.formats import Shape, WeightFormat
from .rounding.rounded import Kernels
from .stored_names import EMBEDDING, FINAL_NORM, HEAD, Key


@dataclass(frozen=True)
class Placement:
    """Where weights are kept, and as what. `load_model` explains the fields."""

    device: torch.device
    dtype: torch.dtype
    weight_format: WeightFormat
    num_gpu_layers: int | None
    num_gpu_experts: int
    triton: bool


class Model(Holder):
    def __init__(self, config: Any, shapes: Architecture, weights: Weights, placement: Placement) -> None:
        super().__init__(placement.device, placement.dtype, placement.triton)
        self.architecture, self.placement = shapes, placement
        if rounding := placement.weight_format.rounding:
            self.kernels = self.choose_kernels(weight_sample(rounding, self.dtype, self.device))
        self._packing = Packing(shapes.layer_shapes(), placement.weight_format, self.dtype, self.kernels)
        # Rounded, as Gemma has it.
        self._embedding_scale = torch.tensor(shapes.hidden**0.5, dtype=self.dtype, device="cpu").item()
        self.ropes = ropes_of(config, shapes.head_size, self.device)
        self._experts: Sequence[Experts | None] = [None] * shapes.layers
        if mixture := shapes.mixture:
            packing = replace(self._packing, shapes=shapes.mlp_shapes())
            self._experts = load_experts(self, mixture, packing, weights, shapes.layers, placement.num_gpu_experts)
        self._load(weights)
        self._final_norm = self._on_device(weights, Key(FINAL_NORM), (shapes.hidden,))

    @property
    def can_be_captured(self) -> bool:
        """Whether decode can replay CUDA graphs."""
        return self.triton

    def _load(self, weights: Weights) -> None:
        shapes = self.architecture
        table = shapes.vocabulary, shapes.hidden
        self._embedding = self._on_device(weights, Key(EMBEDDING), table)
        self._layers = [self._load_layer(weights, index) for index in range(shapes.layers)]
        self._head = self._embedding if shapes.tied_head else self._on_device(weights, Key(HEAD), table)

    def _load_layer(self, weights: Weights, index: int) -> Layer:
        if self.placement.weight_format.rounding:
            loaded = self._packing.fill(self.device_bytes(self._packing.nbytes), weights, index)
        else:
            shapes = self.architecture.layer_shapes().items()
            loaded = {name: pack(self._on_device(weights, Key(name, index), dims)) for name, dims in shapes}
        return self._layer(index, loaded)

    def _layer(self, index: int, weights: dict[str, Any]) -> Layer:
        return Layer(self.architecture, experts=self._experts[index], **weights)

    def _on_device(self, weights: Weights, key: Key, shape: Shape) -> Tensor:
        tensor = torch.empty(shape, dtype=self.dtype, device=self.device)
        weights.fill(tensor, key)
        return tensor

    def unpack_weights(self) -> None:
        """torch.compile cannot take weights in oneDNN's layout."""
        for index, layer in enumerate(self._layers):
            held = {name: getattr(layer, name) for name in self.architecture.layer_shapes()}
            self._layers[index] = replace(layer, **{name: w.to_dense() for name, w in held.items() if is_packed(w)})

    def set_length(self, length: int) -> None:
        """Of the sequence, once the next tokens are in."""
        for rope in dict.fromkeys(self.ropes):
            rope.set_length(length)

    def positions(self, start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, dtype=torch.float32, device=self.device)

    def angles(self, positions: Tensor) -> list[Angles]:
        """For each layer."""
        angles = {rope: rope.angles(positions, self.dtype) for rope in dict.fromkeys(self.ropes)}
        return [angles[rope] for rope in self.ropes]

    def embed(self, ids: Tensor, out: Tensor | None = None) -> Tensor:
        """[n] -> [n, hidden]"""
        if out is None:
            out = torch.empty(len(ids), self.architecture.hidden, dtype=self.dtype, device=self.device)
        self._look_up(ids, out)
        return out.mul_(self._embedding_scale) if self.architecture.is_gemma else out

    def _look_up(self, ids: Tensor, out: Tensor) -> None:
        torch.index_select(self._embedding, 0, ids.to(self.device, non_blocking=True), out=out)

    def layers(self) -> Iterator[Layer]:
        """Each layer is good until the next is asked for."""
        return iter(self._layers)

    def logits(self, hidden: Tensor, fused: Kernels | None = None) -> Tensor:
        """[1, hidden] -> [vocabulary]"""
        normed = F.rms_norm(hidden, self._final_norm.shape, self._final_norm, self.architecture.norm_eps)
        return fused.product(normed, self._head)[0] if fused else self._apply_head(normed)

    def _apply_head(self, normed: Tensor) -> Tensor:
        return table_linear(normed, self._head)[0]
