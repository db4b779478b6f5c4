"""The formats of KV and of weights, as plain data: how many bits, in what groups, and so how many bytes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

Shape = tuple[int, ...]

KV_BITS = {"k8v8": (8, 8), "k8v4": (8, 4), "k4v4": (4, 4)}  # of keys, and of values
KV_FORMATS = ("exact", *KV_BITS)
MATRICES = ("qkv", "out", "gate_up", "down")  # what a weight format rounds. Norms, routers and tables stay exact
MOST_SPLITS = 64  # into which the kernel for one token's attention divides the keys
_KV_GROUP = 32
_ALIGNMENT = 256  # bytes between packed weights, so that each is as aligned as a tensor of its own


@dataclass(frozen=True)
class Rounding:
    """A number is (code - zero) * scale. Each group of neighbours in a row has one scale, in the model's dtype."""

    bits: int
    zero: float | None  # None: each group has its own, in one byte
    group: int | None = None  # None: the whole row
    is_reordered: bool = False  # a weight's columns are not in the order of its inputs, which it keeps as int32

    @classmethod
    def symmetric(cls, bits: int, group: int | None = None) -> Rounding:
        return cls(bits, (2**bits - 1) / 2, group)

    def row_bytes(self, columns: int, element_bytes: int) -> tuple[int, int, int]:
        """Of its codes, its scales and its zeros."""
        groups = columns // (self.group or columns)
        return columns * self.bits // 8, groups * element_bytes, groups if self.zero is None else 0


def kv_roundings(kv_format: str, head_size: int) -> list[Rounding]:
    """Of keys, and of values. No group spans two heads."""
    return [Rounding.symmetric(bits, math.gcd(head_size, _KV_GROUP)) for bits in KV_BITS[kv_format]]


@dataclass(frozen=True)
class WeightFormat:
    name: str
    rounding: Rounding | None = None
    stored_by: str = ""  # for a checkpoint's own format: how its files lay it out

    def part_bytes(self, weight: str, shape: Shape, element_bytes: int) -> list[int]:
        """Of an exact weight, or of the codes, scales, zeros and order of a rounded one."""
        if self.rounding is None or weight not in MATRICES:
            return [math.prod(shape) * element_bytes]
        order_bytes = 4 * shape[1] if self.rounding.is_reordered else 0
        return [*(shape[0] * size for size in self.rounding.row_bytes(shape[1], element_bytes)), order_bytes]

    def packed_bytes(self, shapes: Mapping[str, Shape], element_bytes: int) -> int:
        return sum(aligned(size) for each in shapes.items() for size in self.part_bytes(*each, element_bytes))


EXACT = WeightFormat("exact")
WEIGHT_FORMATS = {"exact": EXACT, "int8": WeightFormat("int8", Rounding.symmetric(8))}


def aligned(size_bytes: int) -> int:
    return -(-size_bytes // _ALIGNMENT) * _ALIGNMENT
