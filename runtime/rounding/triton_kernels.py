"""Triton kernels for rounded numbers. `rounded.Kernels` says what they compute.

Decoding is bound by memory, so each reads its codes once and widens them in registers.
"""

# Triton reads annotations as its own types, and its functions' results have none that Python's checker can follow.
# pyright: reportAttributeAccessIssue=false, reportOperatorIssue=false

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .rounded import Rounded

_TILE_ROWS, _TILE_COLUMNS = 8, 512  # of a weight: 4 KiB of codes at a time, and several programs for each SM
_KEY_TILE_BYTES = 16384  # of widened keys at a time. With the values, that fits the 64 KiB of capability 7.5
_LEAST_DOT = 16  # the shortest side that `tl.dot` takes
_LEAST_SPLIT_KEYS, _MOST_SPLITS = 256, 64


def assign(matrix: Rounded, numbers: Tensor) -> None:
    rounding, (rows, columns) = matrix.rounding, matrix.shape
    _launch(
        _assign,
        (rows, triton.cdiv(columns, _TILE_COLUMNS)),
        *(numbers, numbers.stride(0), matrix.codes, matrix.scales, matrix.codes.stride(0), matrix.scales.stride(0)),
        *(rounding.bits, rounding.zero, rounding.group, columns, _TILE_COLUMNS),
    )


def widen(matrix: Rounded, out: Tensor) -> Tensor:
    rows, columns = matrix.shape
    grid = triton.cdiv(rows, _TILE_ROWS), triton.cdiv(columns, _TILE_COLUMNS)
    _launch(_widen, grid, out, out.stride(0), rows, *_matrix_arguments(matrix))
    return out


def product(x: Tensor, weight: Rounded, bias: Tensor | None, add_to: Tensor | None) -> Tensor:
    rows = weight.shape[0]
    out = x.new_empty(1, rows) if add_to is None else add_to
    grid = (triton.cdiv(rows, _TILE_ROWS),)
    _launch(_product, grid, x.contiguous(), bias, out, add_to is not None, rows, *_matrix_arguments(weight))
    return out


def attend(q: Tensor, keys: Rounded, values: Rounded) -> tuple[Tensor, Tensor]:
    """One query has too few heads to fill a card, so the keys are split among programs, and the splits merged."""
    (_, heads, size), (tokens, width) = q.shape, keys.shape
    kv_heads, padded_size = width // size, max(triton.next_power_of_2(size), _LEAST_DOT)
    split_keys = triton.cdiv(tokens, _MOST_SPLITS * _LEAST_SPLIT_KEYS) * _LEAST_SPLIT_KEYS
    splits = triton.cdiv(tokens, split_keys)
    split_out = q.new_empty(splits, heads, size, dtype=torch.float32)
    split_lse = q.new_empty(splits, heads, dtype=torch.float32)
    _launch(
        _attend_split,
        (splits, kv_heads),
        *(q.contiguous(), split_out, split_lse, tokens, split_keys),
        *(keys.codes, keys.scales, keys.codes.stride(0), keys.scales.stride(0)),
        *(values.codes, values.scales, values.codes.stride(0), values.scales.stride(0)),
        KEY_BITS=keys.rounding.bits,
        KEY_ZERO=keys.rounding.zero,
        VALUE_BITS=values.rounding.bits,
        VALUE_ZERO=values.rounding.zero,
        GROUP=keys.rounding.group,
        QUERIES=heads // kv_heads,
        PADDED_QUERIES=max(triton.next_power_of_2(heads // kv_heads), _LEAST_DOT),
        SIZE=size,
        PADDED_SIZE=padded_size,
        KEYS=min(_KEY_TILE_BYTES // (padded_size * q.itemsize), 64),
        num_stages=2,
    )
    out, lse = q.new_empty(q.shape), split_lse.new_empty(1, heads)
    _launch(_merge_splits, (heads,), split_out, split_lse, out, lse, splits, size, padded_size, _MOST_SPLITS)
    return out, lse


def _launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    with torch.cuda.device(arguments[0].get_device()):  # Triton launches on the current card
        kernel[grid](*arguments, **options)


def _matrix_arguments(matrix: Rounded) -> tuple[Any, ...]:
    rounding, columns = matrix.rounding, matrix.shape[1]
    run = min(rounding.group or _TILE_COLUMNS, _TILE_COLUMNS)
    return (
        *(matrix.codes, matrix.scales, matrix.zeros, matrix.codes.stride(0), matrix.scales.stride(0)),
        *(rounding.bits, rounding.zero, rounding.group or columns, run, columns, _TILE_ROWS, _TILE_COLUMNS),
    )


# fmt: off
@triton.jit
def _assign(
    numbers, number_stride, codes, scales, code_stride, scale_stride,
    BITS: tl.constexpr, ZERO: tl.constexpr, GROUP: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr,
):
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH
    group = first // GROUP + tl.arange(0, WIDTH // GROUP)
    column = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    groups = tl.load(numbers + row * number_stride + column, column < COLUMNS, 0).to(tl.float32)
    scale = (tl.max(tl.abs(groups), 1) * (1 / (2**BITS - 1 - ZERO))).to(scales.dtype.element_ty)
    tl.store(scales + row * scale_stride + group, scale, group < COLUMNS // GROUP)

    steps = tl.div_rn(groups, tl.where(scale > 0, scale.to(tl.float32), 1.0)[:, None])
    code = tl.reshape(tl.minimum(tl.maximum(steps + (ZERO + 0.5), 0.0), 2.0**BITS - 1).to(tl.uint8), (WIDTH,))
    if BITS == 4:
        low, high = tl.split(tl.reshape(code, (WIDTH // 2, 2)))
        code = low | (high << 4)
    byte = first // (8 // BITS) + tl.arange(0, WIDTH * BITS // 8)
    tl.store(codes + row * code_stride + byte, code, byte < COLUMNS * BITS // 8)


@triton.jit
def _tile(
    codes, scales, zeros, code_stride, scale_stride, row, has_row, first,
    BITS: tl.constexpr, ZERO: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    COLUMNS: tl.constexpr, WIDTH: tl.constexpr,
):
    """WIDTH columns from `first` on, of these rows, in fp32. Each RUN of columns lies within one group."""
    row, has_row = row.to(tl.int64)[:, None], has_row[:, None]
    byte = first // (8 // BITS) + tl.arange(0, WIDTH * BITS // 8)[None, :]
    code = tl.load(codes + row * code_stride + byte, has_row & (byte < COLUMNS * BITS // 8), 0)
    if BITS == 4:
        code = tl.interleave(code & 15, code >> 4)
    runs = tl.reshape(code.to(tl.float32), (code.shape[0], WIDTH // RUN, RUN))

    column = first + tl.arange(0, WIDTH // RUN)[None, :] * RUN
    group, has_group = row * scale_stride + column // GROUP, has_row & (column < COLUMNS)
    if zeros is None:
        runs -= ZERO
    else:
        runs -= tl.load(zeros + group, has_group, 0).to(tl.float32)[:, :, None]
    runs *= tl.load(scales + group, has_group, 0).to(tl.float32)[:, :, None]
    return tl.reshape(runs, (code.shape[0], WIDTH))


@triton.jit(do_not_specialize=["rows"])
def _widen(
    out, out_stride, rows, codes, scales, zeros, code_stride, scale_stride,
    BITS: tl.constexpr, ZERO: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    COLUMNS: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):
    row, first = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * WIDTH
    tile = _tile(
        codes, scales, zeros, code_stride, scale_stride, row, row < rows, first, BITS, ZERO, GROUP, RUN, COLUMNS, WIDTH
    )
    column = first + tl.arange(0, WIDTH)[None, :]
    tl.store(out + row.to(tl.int64)[:, None] * out_stride + column, tile, (row < rows)[:, None] & (column < COLUMNS))


@triton.jit
def _product(
    x, bias, out, ADDS: tl.constexpr, rows, codes, scales, zeros, code_stride, scale_stride,
    BITS: tl.constexpr, ZERO: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    COLUMNS: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    has_row = row < rows
    sums = tl.zeros((ROWS, WIDTH), tl.float32)
    for first in range(0, COLUMNS, WIDTH):
        tile = _tile(
            codes, scales, zeros, code_stride, scale_stride, row, has_row, first, BITS, ZERO, GROUP, RUN, COLUMNS, WIDTH
        )
        column = first + tl.arange(0, WIDTH)
        sums += tile * tl.load(x + column, column < COLUMNS, 0).to(tl.float32)[None, :]
    total = tl.sum(sums, 1)
    if bias is not None:
        total += tl.load(bias + row, has_row).to(tl.float32)
    if ADDS:
        total += tl.load(out + row, has_row).to(tl.float32)
    tl.store(out + row, total, has_row)


@triton.jit(do_not_specialize=["tokens"])
def _attend_split(
    q, split_out, split_lse, tokens, split_keys,
    key_codes, key_scales, key_code_stride, key_scale_stride,
    value_codes, value_scales, value_code_stride, value_scale_stride,
    KEY_BITS: tl.constexpr, KEY_ZERO: tl.constexpr, VALUE_BITS: tl.constexpr, VALUE_ZERO: tl.constexpr,
    GROUP: tl.constexpr, QUERIES: tl.constexpr, PADDED_QUERIES: tl.constexpr,
    SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, KEYS: tl.constexpr,
):
    """One split of one KV head, for the QUERIES heads that share it, with a running softmax."""
    split, kv_head = tl.program_id(0), tl.program_id(1)
    key_codes += kv_head * (SIZE * KEY_BITS // 8)
    value_codes += kv_head * (SIZE * VALUE_BITS // 8)
    key_scales += kv_head * (SIZE // GROUP)
    value_scales += kv_head * (SIZE // GROUP)
    query, column = tl.arange(0, PADDED_QUERIES), tl.arange(0, PADDED_SIZE)[None, :]
    head, is_real = kv_head * QUERIES + query, (query < QUERIES)[:, None] & (column < SIZE)
    queries = tl.load(q + head[:, None] * SIZE + column, is_real, 0)

    largest = tl.full((PADDED_QUERIES,), float("-inf"), tl.float32)
    weight = tl.zeros((PADDED_QUERIES,), tl.float32)
    total = tl.zeros((PADDED_QUERIES, PADDED_SIZE), tl.float32)
    for first in range(split * split_keys, tl.minimum((split + 1) * split_keys, tokens), KEYS):
        token = first + tl.arange(0, KEYS)
        has_token = token < tokens
        keys = _tile(
            key_codes, key_scales, None, key_code_stride, key_scale_stride, token, has_token, 0,
            KEY_BITS, KEY_ZERO, GROUP, GROUP, SIZE, PADDED_SIZE,
        )
        values = _tile(
            value_codes, value_scales, None, value_code_stride, value_scale_stride, token, has_token, 0,
            VALUE_BITS, VALUE_ZERO, GROUP, GROUP, SIZE, PADDED_SIZE,
        )
        scores = tl.dot(queries, tl.trans(keys.to(queries.dtype)), input_precision="ieee") * SIZE**-0.5
        scores = tl.where(has_token[None, :], scores, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        shares, shrink = tl.exp(scores - new_largest[:, None]), tl.exp(largest - new_largest)
        added = tl.dot(shares.to(queries.dtype), values.to(queries.dtype), input_precision="ieee")
        total, weight, largest = total * shrink[:, None] + added, weight * shrink + tl.sum(shares, 1), new_largest

    place = split * tl.num_programs(1) * QUERIES + head
    tl.store(split_out + place[:, None] * SIZE + column, total / weight[:, None], is_real)
    tl.store(split_lse + place, largest + tl.log(weight), query < QUERIES)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    split_out, split_lse, out, lse, splits, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, MOST_SPLITS: tl.constexpr
):
    head, split, column = tl.program_id(0), tl.arange(0, MOST_SPLITS), tl.arange(0, PADDED_SIZE)
    place, has_split = split * tl.num_programs(0) + head, split < splits
    lses = tl.load(split_lse + place, has_split, float("-inf"))
    outs = tl.load(split_out + place[:, None] * SIZE + column[None, :], has_split[:, None] & (column < SIZE), 0)
    largest = tl.max(lses, 0)
    shares = tl.exp(lses - largest)
    weight = tl.sum(shares, 0)
    tl.store(out + head * SIZE + column, tl.sum(outs * shares[:, None], 0) / weight, column < SIZE)
    tl.store(lse + head, largest + tl.log(weight))
# fmt: on
