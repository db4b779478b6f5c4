"""Rotary position embedding. transformers supplies the frequencies of each scaling."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Angles(NamedTuple):
    cos: Tensor  # [tokens, 1, 1, size / 2]
    sin: Tensor  # [tokens, 1, 2, size / 2]: negative for the first half of a head, positive for the second

    @classmethod
    def of(cls, cos: Tensor, sin: Tensor) -> Angles:
        return cls(cos[:, None, None], torch.stack((-sin, sin), 1)[:, None])

    def rows(self, start: int, stop: int) -> Angles:
        return Angles(self.cos[start:stop], self.sin[start:stop])


class Rope:
    def __init__(self, config: Any, layer_type: str | None, head_size: int, device: torch.device) -> None:
        """`layer_type` is for a config that has parameters for each type of layer."""
        self._config, self._layer_type, self._head_size, self._device = config, layer_type, head_size, device
        self._parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
        self._type = self._parameters["rope_type"]
        self._frequencies, self._scale = self._for_length(1)

    def _for_length(self, length: int) -> tuple[Tensor, float]:
        if self._type == "default":
            exponents = torch.arange(0, self._head_size, 2, dtype=torch.float32, device="cpu") / self._head_size
            frequencies, scale = 1.0 / self._parameters["rope_theta"] ** exponents, 1.0
        else:
            from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

            frequencies, scale = ROPE_INIT_FUNCTIONS[self._type](
                self._config, seq_len=length, layer_type=self._layer_type
            )
        return frequencies.to(self._device, non_blocking=True), scale

    def set_length(self, length: int) -> None:
        """Two scalings choose their frequencies by the sequence's length: the prompt's, then each new token's."""
        if self._type in ("dynamic", "longrope"):
            self._frequencies.copy_(self._for_length(length)[0])  # in place, for a graph reads them there

    def cos_sin(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Each [tokens, size / 2], in fp32."""
        phase = torch.outer(positions.float(), self._frequencies)
        cos, sin = phase.cos(), phase.sin_()
        return (cos, sin) if self._scale == 1 else (cos.mul_(self._scale), sin.mul_(self._scale))

    def angles(self, positions: Tensor, dtype: torch.dtype) -> Angles:
        return Angles.of(*(part.to(dtype) for part in self.cos_sin(positions)))


def ropes_of(config: Any, head_size: int, device: torch.device) -> list[Rope]:
    """One for each layer. Layers of one type share theirs."""
    by_type = "rope_type" not in config.rope_parameters
    types = config.layer_types if by_type else [None] * config.num_hidden_layers
    ropes = {each: Rope(config, each, head_size, device) for each in dict.fromkeys(types)}
    return [ropes[each] for each in types]


def rotate(x: Tensor, angles: Angles, *, in_place: bool = False) -> Tensor:
    """x [tokens, heads, size]. The arithmetic, and the result, are in the dtype of the angles."""
    halves = x.unflatten(-1, (2, -1)).to(angles.cos.dtype)
    swapped = halves.flip(-2)
    turned = halves.mul_(angles.cos) if in_place else halves * angles.cos
    return turned.addcmul_(swapped, angles.sin).flatten(-2)
