"""Where weights come from: safetensors files, or a seeded generator. A weight that is kept rounded is rounded a few
rows at a time, on the device, so the wide model is never whole anywhere."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from .rounding.rounded import Rounded
from .stored_names import Key
from .tensor_index import CODES, SCALES, ZEROS, TensorIndex

_DRAWN_PIECE, _ROUNDED_PIECE = 1 << 24, 1 << 22  # elements


class Weights(Protocol):
    def fill(self, target: Tensor | Rounded, key: Key) -> None: ...


class Safetensors:
    """Each tensor goes from the mapped file straight into its place in the fused weight."""

    def __init__(self, index: TensorIndex, device: torch.device) -> None:
        self._index, self._shapes, self._device = index, index.architecture, device

    def fill(self, target: Tensor | Rounded, key: Key) -> None:
        if isinstance(target, Tensor):
            self._copy(target, key, "weight", lambda tensor: self._as_we_apply(tensor, key))
        elif self._shapes.checkpoint_format.rounding:
            self._copy(target.codes, key, CODES, lambda words: words.view(torch.uint8))
            self._copy(target.scales, key, SCALES, lambda scales: scales)
            if target.zeros is not None:
                self._copy(target.zeros, key, ZEROS, _unpack_rows)
        else:
            row = 0
            for tensor in self._read(key, "weight"):
                for piece in tensor.split(_piece_rows(target)):
                    target.rows(row, row + len(piece)).assign(piece.to(self._device))
                    row += len(piece)

    def _as_we_apply(self, tensor: Tensor, key: Key) -> Tensor:
        """Gemma's offset of each norm and its scale of queries go into the weights, and cost nothing later."""
        if not (self._shapes.is_gemma and key.name.endswith("norm")):
            return tensor
        return (tensor.float() + 1) * (self._shapes.query_scale if key.name == "q_norm" else 1)

    def _copy(self, target: Tensor, key: Key, part: str, convert: Callable[[Tensor], Tensor]) -> None:
        row = 0
        for tensor in map(convert, self._read(key, part)):
            target[row : row + len(tensor)].copy_(tensor)
            row += len(tensor)

    def _read(self, key: Key, part: str) -> Iterator[Tensor]:
        for stored in self._index.find(key, part):
            # Opened for each tensor, so that the file's pages are let go as loading moves on.
            with safe_open(stored.file, framework="pt") as file:
                yield file.get_tensor(stored.name)


class RandomWeights:
    """Drawn on the device, which is far faster than the host for an 8B model."""

    def __init__(self, device: torch.device, seed: int) -> None:
        self._device, self._generator = device, torch.Generator(device).manual_seed(seed)

    def fill(self, target: Tensor | Rounded, key: Key) -> None:
        if isinstance(target, Rounded):
            for row in range(0, target.shape[0], _piece_rows(target)):
                piece = target.rows(row, row + _piece_rows(target))
                piece.assign(self._draw(torch.empty(piece.shape, dtype=piece.scales.dtype, device=self._device)))
        elif key.name.endswith("norm"):
            target.fill_(1)
        else:
            for piece in target.view(-1).split(_DRAWN_PIECE):
                if piece.device.type == self._device.type:
                    self._draw(piece)
                else:
                    piece.copy_(self._draw(torch.empty_like(piece, device=self._device)))

    def _draw(self, tensor: Tensor) -> Tensor:
        return tensor.normal_(0, 0.02, generator=self._generator)


def _piece_rows(target: Rounded) -> int:
    return max(_ROUNDED_PIECE // target.shape[1], 1)


def _unpack_rows(words: Tensor) -> Tensor:
    """[rows / 8, groups] -> [rows, groups]. The first of eight rows is in the lowest bits."""
    return ((words[:, None] >> torch.arange(0, 32, 4, device=words.device)[:, None]) & 15).flatten(0, 1).to(torch.uint8)
