"""How keys and values are written and read: as they are, or rounded."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from .attention import Attention
from .holder import Holder
from .kv_layout import KVLayout
from .rounding import reference
from .rounding.choice import random_numbers
from .rounding.formats import kv_roundings
from .rounding.rounded import Kernels, Matrix, Rounded

_SAMPLE_TOKENS = 300  # more than one split of keys
_CENTRE_TOKENS = 16  # the mean of so few keys says little, and counts half


class ExactKV:
    """Stored as [tokens, 2, kv_heads, head_size]."""

    kernels: Kernels | None = None

    def __init__(self, model: Holder, layout: KVLayout) -> None:
        self._token_bytes = layout.token_bytes  # as the layout's format stores it
        self._shape, self._dtype, self._device = layout.shape, model.dtype, model.device

    def view(self, memory: Tensor) -> Tensor:
        """Bytes, as stored tokens."""
        numbers, kv_heads, size = memory.view(self._dtype), self._shape.kv_heads, self._shape.head_size
        tokens = len(numbers) // (2 * kv_heads * size)
        if self._device.type != "cpu":
            return numbers.view(tokens, 2, kv_heads, size)
        # The same shape, but each head's tokens lie together: the CPU's kernel reads that up to twice as fast.
        return numbers.view(2, kv_heads, tokens, size).movedim(2, 0)

    def turn(self, heads: Tensor) -> Tensor:
        """Takes queries to the axes that KV is stored in, and attention's output back."""
        return heads

    def prepare(self, layer: int, kv: Tensor, start: int) -> Tensor:
        """The KV of tokens from `start` on, in those axes."""
        return kv

    def write(self, stored: Tensor, prepared: Tensor) -> None:
        stored.copy_(prepared)

    def read(self, attention: Attention, stored: Tensor, first_position: int) -> None:
        attention.add(stored, first_position)

    def attend_at(self, position: Tensor, layer: int, stored: Tensor, qkv: Tensor, kernels: Kernels) -> Tensor:
        """Writes one token's KV and attends: qkv [1, heads + 2 * kv_heads, size] -> [1, heads * size]."""
        matrices, heads = self._matrices(stored, kernels), self._shape.heads
        kernels.store(*matrices, qkv[:, heads:].view(1, 2, -1), self._centre(layer), position)
        return kernels.attend(qkv[:, :heads], *matrices, position)[0].flatten(1)

    def _centre(self, layer: int) -> Tensor | None:
        """What is taken from each of a layer's keys."""
        return None

    def _matrices(self, stored: Tensor, kernels: Kernels) -> tuple[Matrix, Matrix]:
        """The keys and the values, each [tokens, kv_heads * head_size]."""
        return stored[:, 0].flatten(1), stored[:, 1].flatten(1)

    def sample(self, kernels: Kernels) -> Tensor:
        """A little writing and attending, by which kernels are checked."""
        shape, random = self._shape, functools.partial(random_numbers, dtype=self._dtype, device=self._device)
        stored = self.view(torch.empty(_SAMPLE_TOKENS * self._token_bytes, dtype=torch.uint8, device=self._device))
        matrices, kv = self._matrices(stored, kernels), random(_SAMPLE_TOKENS, 2, shape.kv_heads * shape.head_size)
        kernels.store(*matrices, kv)
        errors = [  # a number between two codes may get either
            ((matrix.widened() if isinstance(matrix, Rounded) else matrix) - numbers).abs().mean(1)
            for matrix, numbers in zip(matrices, kv.unbind(1), strict=True)
        ]
        if not shape.is_plain:  # no kernel attends over it, so the errors stand beside the numbers
            return torch.cat((*errors, kv[0, 0]))
        reference.store(*matrices, kv)
        position = torch.tensor([_SAMPLE_TOKENS - 2], device=self._device)
        out, lse = kernels.attend(3 * random(1, shape.heads, shape.head_size).flip(2), *matrices, position)
        return torch.cat((*errors, out.flatten(), lse.flatten() / 4))


class RoundedKV(ExactKV):
    """Stored as [tokens, bytes]: the codes of a token's keys, those of its values, then the scales of each.

    A few channels of a head are far larger than the rest, and would set every scale. Two changes that leave attention
    as it is even them out: a Hadamard rotation of each head, and taking one centre from all keys of a layer.
    """

    def __init__(self, model: Holder, layout: KVLayout) -> None:
        super().__init__(model, layout)
        shapes, self._widened_tokens = layout.shape, layout.widened_tokens
        self._roundings = kv_roundings(layout.settings.kv_format, shapes.head_size)
        width = shapes.kv_heads * shapes.head_size
        codes, scales, _ = zip(*(each.row_bytes(width, model.dtype.itemsize) for each in self._roundings), strict=True)
        self._part_bytes = [*codes, *scales]
        self._rotation = _hadamard(math.gcd(shapes.head_size, 256)).to(model.device, model.dtype)
        self._centres = self._rotation.new_zeros(len(shapes.windows), shapes.kv_heads, shapes.head_size)
        self.kernels = self._kernels = model.choose_kernels(self.sample)
        # The reference widens all that it is given, and the kernel nothing.
        self._attended_tokens = layout.widened_tokens if self.kernels is reference else layout.max_tokens

    def view(self, memory: Tensor) -> Tensor:
        return memory.view(len(memory) // self._token_bytes, self._token_bytes)

    def turn(self, heads: Tensor) -> Tensor:
        return (heads.reshape(-1, len(self._rotation)) @ self._rotation).view(heads.shape)

    def prepare(self, layer: int, kv: Tensor, start: int) -> Tensor:
        turned = self.turn(kv)
        keys = turned[:, 0]
        if start == 0:
            torch.mul(keys.mean(0), len(keys) / (len(keys) + _CENTRE_TOKENS), out=self._centres[layer])
        keys.sub_(self._centres[layer])
        return turned

    def write(self, stored: Tensor, prepared: Tensor) -> None:
        self._kernels.store(*self._matrices(stored, self._kernels), prepared.flatten(2))

    def read(self, attention: Attention, stored: Tensor, first_position: int) -> None:
        if len(attention.q) == 1:
            for part in stored.split(self._attended_tokens):
                attention.merge(*self._kernels.attend(attention.q, *self._matrices(part, self._kernels)))
        else:  # many queries share the cost of widening
            self._read_widened(attention, stored, first_position)

    def attend_at(self, position: Tensor, layer: int, stored: Tensor, qkv: Tensor, kernels: Kernels) -> Tensor:
        def turn(heads: Tensor) -> Tensor:
            return kernels.product(heads.view(-1, len(self._rotation)), self._rotation).view(heads.shape)

        return turn(super().attend_at(position, layer, stored, turn(qkv), kernels))

    def _centre(self, layer: int) -> Tensor | None:
        return self._centres[layer].flatten()

    def _read_widened(self, attention: Attention, stored: Tensor, first_position: int) -> None:
        for start in range(0, len(stored), self._widened_tokens):
            attention.add(self._widen(stored[start : start + self._widened_tokens]), first_position + start)

    def _widen(self, stored: Tensor) -> Tensor:
        kv = self._rotation.new_empty(len(stored), 2, self._shape.kv_heads, self._shape.head_size)
        for matrix, numbers in zip(self._matrices(stored, self._kernels), kv.flatten(2).unbind(1), strict=True):
            self._kernels.widen(matrix, numbers)
        return kv

    def _matrices(self, stored: Tensor, kernels: Kernels) -> tuple[Rounded, Rounded]:
        parts = stored.split(self._part_bytes, 1)
        keys, values = (
            Rounded(rounding, kernels, codes, scales.view(self._dtype))
            for rounding, codes, scales in zip(self._roundings, parts[:2], parts[2:], strict=True)
        )
        return keys, values


class RestoredKV(RoundedKV):
    """For attention that a rotation or a centre would change. KV is stored turned, and is turned back to be read."""

    def turn(self, heads: Tensor) -> Tensor:
        return heads

    def prepare(self, layer: int, kv: Tensor, start: int) -> Tensor:
        return kv

    def write(self, stored: Tensor, prepared: Tensor) -> None:
        super().write(stored, super().turn(prepared))

    def read(self, attention: Attention, stored: Tensor, first_position: int) -> None:
        self._read_widened(attention, stored, first_position)

    def _widen(self, stored: Tensor) -> Tensor:
        return super().turn(super()._widen(stored))


def format_of(model: Holder, layout: KVLayout) -> ExactKV:
    if layout.is_exact:
        return ExactKV(model, layout)
    return (RoundedKV if layout.shape.is_plain else RestoredKV)(model, layout)


def _hadamard(size: int) -> Tensor:
    """Its own inverse. `size` is a power of two."""
    matrix = torch.ones(1, 1, device="cpu")
    while len(matrix) < size:
        matrix = torch.cat((torch.cat((matrix, matrix), 1), torch.cat((matrix, -matrix), 1)))
    return matrix / size**0.5
