"""Triton kernels for the rest of a layer: products with weights, and the small steps between them."""

# Triton reads annotations as its own types, and its functions' results have none that Python's checker can follow.
# pyright: reportAttributeAccessIssue=false, reportOperatorIssue=false, reportArgumentType=false

from __future__ import annotations

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..rope import Angles
from .rounded import HeadNorms, Matrix, Rounded
from .triton_tiles import REST, Parts, groups, launch, lift, subnormals, tile

_ROWS, _WIDENED_COLUMNS = 8, 512
# Each of a program's 128 threads takes a run of columns in all its rows, and so prepares each input once for them.
_RUN, _PRODUCT_COLUMNS = 16, 2048
_GATED_COLUMNS = 1024


def widen(matrix: Rounded, out: Tensor) -> Tensor:
    (rows, columns), run = matrix.shape, min(matrix.rounding.group or _WIDENED_COLUMNS, _WIDENED_COLUMNS)
    grid = triton.cdiv(rows, _ROWS), triton.cdiv(columns, _WIDENED_COLUMNS)
    launch(_widen, grid, out, out.stride(0), rows, *Parts.of(matrix), run, columns, _ROWS, _WIDENED_COLUMNS)
    return out


def product(x: Tensor, weight: Matrix, bias: Tensor | None = None, add_to: Tensor | None = None) -> Tensor:
    return _multiply(weight.in_its_order(x) if isinstance(weight, Rounded) else x, weight, bias, add_to, None, 0)


def expert_product(x: Tensor, experts: Sequence[Matrix], chosen: Tensor) -> Tensor:
    first, last = (Parts.of(each).codes.data_ptr() for each in (experts[0], experts[-1]))
    return _multiply(x, experts[0], None, None, chosen, (last - first) // max(len(experts) - 1, 1))


def _multiply(
    x: Tensor, weight: Matrix, bias: Tensor | None, add_to: Tensor | None, chosen: Tensor | None, expert_bytes: int
) -> Tensor:
    rows, columns = weight.shape
    out = x.new_empty(len(x), rows) if add_to is None else add_to
    x = x if x.stride(1) == 1 else x.contiguous()
    if isinstance(weight, Rounded):
        run, width = min(weight.rounding.group or _RUN, _RUN), _PRODUCT_COLUMNS
    else:
        run, width = _RUN, _PRODUCT_COLUMNS // 2  # its numbers are twice as wide
    launch(
        _product,
        (triton.cdiv(rows, _ROWS), len(x)),
        *(x, x.stride(0), bias, out, add_to is not None, rows, chosen, expert_bytes, *Parts.of(weight)),
        *(run, columns, _ROWS, min(max(triton.next_power_of_2(columns), _RUN), width)),
    )
    return out


def rotate(qk: Tensor, angles: Angles, norms: HeadNorms | None) -> None:
    _, heads, size = qk.shape
    norming = norms or (0, None, None, 0)
    launch(_rotate, (heads,), qk, angles.cos, angles.sin, *norming, size // 2, triton.next_power_of_2(size // 2))


def gated(gate_up: Tensor, activation: str) -> Tensor:
    rows, columns = len(gate_up), gate_up.shape[1] // 2
    out, grid = gate_up.new_empty(rows, columns), (rows, triton.cdiv(columns, _GATED_COLUMNS))
    launch(_gated, grid, gate_up, out, activation == "gelu", columns, _GATED_COLUMNS)
    return out


# fmt: off
@triton.jit(do_not_specialize=["rows"])
def _widen(
    out, out_stride, rows, codes, scales, zeros, code_stride, scale_stride,
    BITS: tl.constexpr, ZERO: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    COLUMNS: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):
    row, first = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * WIDTH
    numbers = tile(
        codes, scales, zeros, code_stride, scale_stride, row, row < rows, first, BITS, ZERO, GROUP, RUN, COLUMNS, WIDTH
    )
    column = first + tl.arange(0, WIDTH)[None, :]
    tl.store(out + row.to(tl.int64)[:, None] * out_stride + column, numbers, (row < rows)[:, None] & (column < COLUMNS))


@triton.jit
def _of_expert(pointer, expert, EXPERT_BYTES: tl.constexpr):
    return pointer + expert * (EXPERT_BYTES * 8 // pointer.dtype.element_ty.primitive_bitwidth)


@triton.jit(do_not_specialize=["rows"])
def _product(
    x, x_stride, bias, out, ADDS: tl.constexpr, rows, chosen, EXPERT_BYTES: tl.constexpr,
    codes, scales, zeros, code_stride, scale_stride, BITS: tl.constexpr, ZERO: tl.constexpr, GROUP: tl.constexpr,
    RUN: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):
    x += tl.program_id(1) * x_stride
    out += tl.program_id(1) * rows
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    has_row = row < rows
    if chosen is not None:
        expert = tl.load(chosen + tl.program_id(1))
        codes = _of_expert(codes, expert, EXPERT_BYTES)
        if scales is not None:
            scales = _of_expert(scales, expert, EXPERT_BYTES)
        if zeros is not None:
            zeros = _of_expert(zeros, expert, EXPERT_BYTES)

    sums = tl.zeros((ROWS, WIDTH if scales is None else WIDTH // RUN), tl.float32)
    for first in range(0, COLUMNS, WIDTH):
        column = first + tl.arange(0, WIDTH)
        inputs = tl.load(x + column, column < COLUMNS, 0).to(tl.float32)
        if scales is None:
            numbers = tile(codes, None, None, code_stride, 0, row, has_row, first, BITS, 0, 0, 0, COLUMNS, WIDTH)
            sums += numbers.to(tl.float32) * inputs[None, :]
        else:  # a scale and a zero are applied to the sum over a run, and not to each code
            code = subnormals(codes, code_stride, row, has_row, first, BITS, COLUMNS, WIDTH)
            scale, zero = groups(scales, zeros, scale_stride, row, has_row, first, ZERO, GROUP, RUN, COLUMNS, WIDTH)
            by_codes = tl.sum(tl.reshape(code * (inputs * lift(BITS, WIDTH))[None, :], (ROWS, WIDTH // RUN, RUN)), 2)
            by_ones = tl.sum(tl.reshape(inputs, (WIDTH // RUN, RUN)), 1)
            sums += scale * (by_codes * REST - zero * by_ones[None, :])
    total = tl.sum(sums, 1)
    if bias is not None:
        total += tl.load(bias + row, has_row).to(tl.float32)
    if ADDS:
        total += tl.load(out + row, has_row).to(tl.float32)
    tl.store(out + row, total, has_row)


@triton.jit
def _rotate(
    qk, cos, sin, QUERY_HEADS: tl.constexpr, query_norm, key_norm, EPS: tl.constexpr,
    HALF: tl.constexpr, PADDED_HALF: tl.constexpr,
):
    head, column = tl.program_id(0), tl.arange(0, PADDED_HALF)
    has_column, start = column < HALF, qk + head * 2 * HALF
    low = tl.load(start + column, has_column, 0).to(tl.float32)
    high = tl.load(start + HALF + column, has_column, 0).to(tl.float32)
    if query_norm is not None:
        weight = query_norm if head < QUERY_HEADS else key_norm
        scale = tl.rsqrt(tl.sum(low * low + high * high, 0) / (2 * HALF) + EPS)
        low *= scale * tl.load(weight + column, has_column, 0).to(tl.float32)
        high *= scale * tl.load(weight + HALF + column, has_column, 0).to(tl.float32)
    cosine = tl.load(cos + column, has_column, 0).to(tl.float32)
    sine = tl.load(sin + HALF + column, has_column, 0).to(tl.float32)
    tl.store(start + column, low * cosine - high * sine, has_column)
    tl.store(start + HALF + column, high * cosine + low * sine, has_column)


@triton.jit
def _gated(gate_up, out, IS_GELU: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr):
    row, column = tl.program_id(0), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    gate = tl.load(gate_up + row * 2 * COLUMNS + column, column < COLUMNS, 0).to(tl.float32)
    up = tl.load(gate_up + row * 2 * COLUMNS + COLUMNS + column, column < COLUMNS, 0).to(tl.float32)
    # GELU's approximation by tanh, as a sigmoid.
    inner = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate) if IS_GELU else gate
    tl.store(out + row * COLUMNS + column, gate * tl.sigmoid(inner) * up, column < COLUMNS)
# fmt: on
