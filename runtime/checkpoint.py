"""Where weights come from: safetensors files, or a seeded generator. A weight that is kept rounded is rounded a few
rows at a time, on the device, so the wide model is never whole anywhere."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from .config_fields import UnsupportedModel
from .rounding.rounded import Rounded
from .rounding.unpacking import unpack
from .stored_names import Key
from .tensor_index import TensorIndex, stored_parts

_DRAWN_PIECE, _ROUNDED_PIECE = 1 << 24, 1 << 22  # elements


class Weights(Protocol):
    def fill(self, target: Tensor | Rounded, key: Key) -> None: ...


class Safetensors:
    """Each tensor goes from the mapped file straight into its place in the fused weight."""

    def __init__(self, index: TensorIndex, device: torch.device) -> None:
        self._index, self._shapes, self._device = index, index.architecture, device

    def fill(self, target: Tensor | Rounded, key: Key) -> None:
        if isinstance(target, Tensor):
            row = 0
            for tensor in self._read(key, "weight"):
                target[row : row + len(tensor)].copy_(self._as_we_apply(tensor, key))
                row += len(tensor)
        elif self._shapes.checkpoint_format.rounding:
            self._fill_4_bits(target, key)
        else:
            row = 0
            for tensor in self._read(key, "weight"):
                for piece in tensor.split(_piece_rows(target)):
                    target.rows(row, row + len(piece)).assign(piece.to(self._device))
                    row += len(piece)

    def _fill_4_bits(self, target: Rounded, key: Key) -> None:
        kept_as, row, first_order = self._shapes.checkpoint_format, 0, None
        parts = [self._read(key, part.name) for part in stored_parts(kept_as, target.shape)]
        for tensors in zip(*parts, strict=True):
            codes, scales, zeros, order = unpack(kept_as, *tensors)
            rows = target.rows(row, row := row + len(codes))
            rows.codes.copy_(codes)
            rows.scales.copy_(scales)
            if rows.zeros is not None and zeros is not None:
                rows.zeros.copy_(zeros)
            if target.order is not None and order is not None:
                first_order = order if first_order is None else first_order
                if not torch.equal(order, first_order):
                    names = " and ".join(each.name for each in self._index.find(key, "g_idx"))
                    raise UnsupportedModel(f"{names} differ, and the runtime multiplies by these weights as one")
                target.order.copy_(order)

    def _as_we_apply(self, tensor: Tensor, key: Key) -> Tensor:
        """Gemma's offset of each norm and its scale of queries go into the weights, and cost nothing later."""
        if not (self._shapes.is_gemma and key.name.endswith("norm")):
            return tensor
        return (tensor.float() + 1) * (self._shapes.query_scale if key.name == "q_norm" else 1)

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
            if target.order is not None:
                target.order.copy_(torch.arange(len(target.order), device=self._device))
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
