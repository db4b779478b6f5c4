"""How a Triton kernel reads stored numbers. Decoding reads each of them once, so every instruction here counts.

A card converts integers to floats at an eighth of the rate at which it multiplies. So a code is not converted. Its
bits are masked where they lie in their word, and read as a subnormal float. That is the code times a power of two.
"""

# Triton reads annotations as its own types, and its functions' results have none that Python's checker can follow.
# pyright: reportAttributeAccessIssue=false, reportOperatorIssue=false, reportArgumentType=false

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .rounded import Matrix

# A subnormal times its column's `lift` is the code over this. No float is large enough to give the code at once.
REST = tl.constexpr(2.0**59)


class Parts(NamedTuple):
    """A matrix, as a kernel's arguments."""

    codes: Tensor  # or the numbers of an exact matrix, which has no scales
    scales: Tensor | None
    zeros: Tensor | None
    code_stride: int
    scale_stride: int
    bits: int
    zero: float | None
    group: int

    @classmethod
    def of(cls, matrix: Matrix) -> Parts:
        if isinstance(matrix, Tensor):
            return cls(matrix, None, None, matrix.stride(0), 0, 8 * matrix.itemsize, None, matrix.shape[1])
        codes, scales, rounding = matrix.codes, matrix.scales, matrix.rounding
        group = rounding.group or matrix.shape[1]
        return cls(codes, scales, matrix.zeros, codes.stride(0), scales.stride(0), rounding.bits, rounding.zero, group)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    with torch.cuda.device(arguments[0].get_device()):  # Triton launches on the current card
        kernel[grid](*arguments, **options)


# fmt: off
@triton.jit
def _fields(low, high, MASK: tl.constexpr):
    """The same bits of each of a word's four bytes, in order. `high` is the word's upper half."""
    return tl.interleave(tl.interleave(low & MASK, high & MASK), tl.interleave(low & (MASK << 8), high & (MASK << 8)))


@triton.jit
def subnormals(codes, stride, row, has_row, first, BITS: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr):
    """The codes of WIDTH columns from `first` on, of these rows. A row is read as words of 32 bits."""
    start = (codes + row.to(tl.int64) * stride).to(tl.pointer_type(tl.uint32))
    word = first // (32 // BITS) + tl.arange(0, WIDTH * BITS // 32)[None, :]
    low = tl.load(start[:, None] + word, has_row[:, None] & (word < COLUMNS * BITS // 32), 0)
    bits = _fields(low, low >> 16, 2**BITS - 1)
    if BITS == 4:
        bits = tl.interleave(bits, _fields(low, low >> 16, 0xF0))
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def lift(BITS: tl.constexpr, WIDTH: tl.constexpr):
    """For each column, 2 to the power of 90 less the place of its code's lowest bit."""
    return ((127 + 90 - tl.arange(0, WIDTH) * BITS % 16) << 23).to(tl.float32, bitcast=True)


@triton.jit
def groups(
    scales, zeros, stride, row, has_row, first,
    ZERO: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr,
):
    """The scales and the zeros, each [rows, WIDTH / RUN] in fp32. A RUN of columns lies within one group."""
    column = first + tl.arange(0, WIDTH // RUN)[None, :] * RUN
    group, has_group = row.to(tl.int64)[:, None] * stride + column // GROUP, has_row[:, None] & (column < COLUMNS)
    scale = tl.load(scales + group, has_group, 0).to(tl.float32)
    if zeros is None:
        zero = tl.full(scale.shape, ZERO, tl.float32)
    else:
        zero = tl.load(zeros + group, has_group, 0).to(tl.float32)
    return scale, zero


@triton.jit
def tile(
    codes, scales, zeros, code_stride, scale_stride, row, has_row, first,
    BITS: tl.constexpr, ZERO: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    COLUMNS: tl.constexpr, WIDTH: tl.constexpr,
):
    """The numbers of WIDTH columns from `first` on, of these rows. Without scales, `codes` are the numbers."""
    if scales is None:
        column = first + tl.arange(0, WIDTH)[None, :]
        has_number = has_row[:, None] & (column < COLUMNS)
        found = tl.load(codes + row.to(tl.int64)[:, None] * code_stride + column, has_number, 0)
    else:
        code = subnormals(codes, code_stride, row, has_row, first, BITS, COLUMNS, WIDTH) * lift(BITS, WIDTH)[None, :]
        scale, zero = groups(scales, zeros, scale_stride, row, has_row, first, ZERO, GROUP, RUN, COLUMNS, WIDTH)
        runs = tl.reshape(code, (code.shape[0], WIDTH // RUN, RUN)) * (scale * REST)[:, :, None]
        found = tl.reshape(runs + (-zero * scale)[:, :, None], (code.shape[0], WIDTH))
    return found
# fmt: on
