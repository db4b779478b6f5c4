"""Where weights come from: safetensors files, or a seeded generator."""

from __future__ import annotations

from typing import Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from .tensor_index import TensorIndex, stored_names

_PIECE = 1 << 24  # elements


class Weights(Protocol):
    def fill(self, target: Tensor, name: str, layer: int | None) -> None: ...


class Safetensors:
    """Each tensor goes from the mapped file straight into its place in the fused weight."""

    def __init__(self, index: TensorIndex) -> None:
        self._index = index

    def fill(self, target: Tensor, name: str, layer: int | None) -> None:
        row = 0
        for stored in stored_names(name, layer):
            # Opened for each tensor, so that the file's pages are let go as loading moves on.
            with safe_open(self._index.files[stored], framework="pt") as file:
                tensor = file.get_tensor(stored)
                target[row : row + len(tensor)].copy_(tensor)
                row += len(tensor)


class RandomWeights:
    """Drawn on the device, which is far faster than the host for an 8B model."""

    def __init__(self, device: torch.device, seed: int) -> None:
        self._device, self._generator = device, torch.Generator(device).manual_seed(seed)

    def fill(self, target: Tensor, name: str, layer: int | None) -> None:
        if name.endswith("norm"):
            target.fill_(1)
            return
        for piece in target.view(-1).split(_PIECE):
            drawn = piece if piece.device.type == self._device.type else torch.empty_like(piece, device=self._device)
            drawn.normal_(0, 0.02, generator=self._generator)
            if drawn is not piece:
                piece.copy_(drawn)
