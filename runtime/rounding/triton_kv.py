"""Triton kernels that write KV and attend over it, exact or rounded."""

# Triton reads annotations as its own types, and its functions' results have none that Python's checker can follow.
# pyright: reportAttributeAccessIssue=false, reportOperatorIssue=false

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from .formats import MOST_SPLITS
from .rounded import Matrix
from .triton_tiles import Parts, launch, tile

_STORED_COLUMNS = 512
_KEY_TILE = 4096  # numbers at a time. More would spill registers on a T4, where Triton uses no tensor cores
_LEAST_DOT = 16  # the shortest inner side that `tl.dot` takes
_LEAST_SPLIT_KEYS = 256


def store(
    keys: Matrix, values: Matrix, kv: Tensor, centre: Tensor | None = None, position: Tensor | None = None
) -> None:
    rows, columns = keys.shape
    launch(
        _store,
        (len(kv), triton.cdiv(columns, _STORED_COLUMNS)),
        *(kv, kv.stride(0), kv.stride(1), centre, position, rows),
        *(*Parts.of(keys), *Parts.of(values), columns, _STORED_COLUMNS),
    )


def attend(q: Tensor, keys: Matrix, values: Matrix, position: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """One query has too few heads to fill a card, so the keys are split among programs, and the splits merged."""
    (_, heads, size), (rows, width) = q.shape, keys.shape
    kv_heads, padded_size = width // size, max(triton.next_power_of_2(size), _LEAST_DOT)
    splits = min(triton.cdiv(rows, _LEAST_SPLIT_KEYS), MOST_SPLITS)
    split_out = q.new_empty(splits, heads, size, dtype=torch.float32)
    split_lse = q.new_empty(splits, heads, dtype=torch.float32)
    launch(
        _attend_split,
        (splits, kv_heads),
        *(q.contiguous(), split_out, split_lse, position, rows, *Parts.of(keys), *Parts.of(values)),
        QUERIES=heads // kv_heads,
        PADDED_QUERIES=triton.next_power_of_2(heads // kv_heads),
        SIZE=size,
        PADDED_SIZE=padded_size,
        KEYS=min(_KEY_TILE // padded_size, 32),
        num_stages=2,
        num_warps=4 if padded_size <= 128 else 8,
    )
    out, lse = q.new_empty(q.shape), split_lse.new_empty(1, heads)
    launch(_merge_splits, (heads,), split_out, split_lse, out, lse, splits, size, padded_size, MOST_SPLITS)
    return out, lse


# fmt: off
@triton.jit
def _store_row(
    numbers, codes, scales, code_stride, scale_stride, row, first,
    BITS: tl.constexpr, ZERO: tl.constexpr, GROUP: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr,
):
    if scales is None:
        column = first + tl.arange(0, WIDTH)
        tl.store(codes + row * code_stride + column, numbers, column < COLUMNS)
    else:
        group, groups = first // GROUP + tl.arange(0, WIDTH // GROUP), tl.reshape(numbers, (WIDTH // GROUP, GROUP))
        scale = (tl.max(tl.abs(groups), 1) * (1 / (2**BITS - 1 - ZERO))).to(scales.dtype.element_ty)
        tl.store(scales + row * scale_stride + group, scale, group < COLUMNS // GROUP)

        steps = tl.div_rn(groups, tl.where(scale > 0, scale.to(tl.float32), 1.0)[:, None])
        code = tl.reshape(tl.minimum(tl.maximum(steps + (ZERO + 0.5), 0.0), 2.0**BITS - 1).to(tl.uint8), (WIDTH,))
        if BITS == 4:
            low, high = tl.split(tl.reshape(code, (WIDTH // 2, 2)))
            code = low | (high << 4)
        byte = first // (8 // BITS) + tl.arange(0, WIDTH * BITS // 8)
        tl.store(codes + row * code_stride + byte, code, byte < COLUMNS * BITS // 8)


@triton.jit(do_not_specialize=["rows"])
def _store(
    kv, token_stride, half_stride, centre, position, rows,
    k_codes, k_scales, k_zeros, k_stride, k_scale_stride,
    K_BITS: tl.constexpr, K_ZERO: tl.constexpr, K_GROUP: tl.constexpr,
    v_codes, v_scales, v_zeros, v_stride, v_scale_stride,
    V_BITS: tl.constexpr, V_ZERO: tl.constexpr, V_GROUP: tl.constexpr,
    COLUMNS: tl.constexpr, WIDTH: tl.constexpr,
):
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH
    row = token if position is None else tl.load(position) % rows
    column = first + tl.arange(0, WIDTH)
    keys = tl.load(kv + token * token_stride + column, column < COLUMNS, 0)
    if centre is not None:
        keys -= tl.load(centre + column, column < COLUMNS, 0)
    keys = keys.to(tl.float32)
    values = tl.load(kv + token * token_stride + half_stride + column, column < COLUMNS, 0).to(tl.float32)
    _store_row(keys, k_codes, k_scales, k_stride, k_scale_stride, row, first, K_BITS, K_ZERO, K_GROUP, COLUMNS, WIDTH)
    _store_row(values, v_codes, v_scales, v_stride, v_scale_stride, row, first, V_BITS, V_ZERO, V_GROUP, COLUMNS, WIDTH)


@triton.jit
def _head(
    codes, scales, code_stride, scale_stride, token, has_token, kv_head,
    BITS: tl.constexpr, ZERO: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr,
):
    if scales is None:
        codes += kv_head * SIZE
    else:
        codes += kv_head * (SIZE * BITS // 8)
        scales += kv_head * (SIZE // GROUP)
    return tile(
        codes, scales, None, code_stride, scale_stride, token, has_token, 0, BITS, ZERO, GROUP, GROUP, SIZE, PADDED_SIZE
    )


@triton.jit(do_not_specialize=["rows"])
def _attend_split(
    q, split_out, split_lse, position, rows,
    k_codes, k_scales, k_zeros, k_stride, k_scale_stride,
    K_BITS: tl.constexpr, K_ZERO: tl.constexpr, K_GROUP: tl.constexpr,
    v_codes, v_scales, v_zeros, v_stride, v_scale_stride,
    V_BITS: tl.constexpr, V_ZERO: tl.constexpr, V_GROUP: tl.constexpr,
    QUERIES: tl.constexpr, PADDED_QUERIES: tl.constexpr, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
):
    """One split of one KV head, for the QUERIES heads that share it, with a running softmax."""
    split, kv_head = tl.program_id(0), tl.program_id(1)
    tokens = rows if position is None else tl.minimum(tl.load(position).to(tl.int32) + 1, rows)
    split_keys = tl.cdiv(tokens, tl.num_programs(0) * KEYS) * KEYS
    query, column = tl.arange(0, PADDED_QUERIES), tl.arange(0, PADDED_SIZE)[None, :]
    head, is_real = kv_head * QUERIES + query, (query < QUERIES)[:, None] & (column < SIZE)
    queries = tl.load(q + head[:, None] * SIZE + column, is_real, 0)

    largest = tl.full((PADDED_QUERIES,), float("-inf"), tl.float32)
    weight = tl.zeros((PADDED_QUERIES,), tl.float32)
    total = tl.zeros((PADDED_QUERIES, PADDED_SIZE), tl.float32)
    for first in range(split * split_keys, tl.minimum((split + 1) * split_keys, tokens), KEYS):
        token = first + tl.arange(0, KEYS)
        has_token = token < tokens
        keys = _head(
            k_codes, k_scales, k_stride, k_scale_stride, token, has_token, kv_head,
            K_BITS, K_ZERO, K_GROUP, SIZE, PADDED_SIZE,
        )
        values = _head(
            v_codes, v_scales, v_stride, v_scale_stride, token, has_token, kv_head,
            V_BITS, V_ZERO, V_GROUP, SIZE, PADDED_SIZE,
        )
        scores = tl.dot(queries, tl.trans(keys.to(queries.dtype)), input_precision="ieee") * SIZE**-0.5
        scores = tl.where(has_token[None, :], scores, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        shares, shrink = tl.exp(scores - new_largest[:, None]), tl.exp(largest - new_largest)
        added = tl.dot(shares.to(queries.dtype), values.to(queries.dtype), input_precision="ieee")
        total, weight, largest = total * shrink[:, None] + added, weight * shrink + tl.sum(shares, 1), new_largest

    weight = tl.maximum(weight, 1.0)  # it is less only in a split that has no keys, whose share is then 0
    place = split * tl.num_programs(1) * QUERIES + head
    tl.store(split_out + place[:, None] * SIZE + column, total / weight[:, None], is_real)
    tl.store(split_lse + place, largest + tl.log(weight), query < QUERIES)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    split_out, split_lse, out, lse, splits, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, MOST: tl.constexpr
):
    head, split, column = tl.program_id(0), tl.arange(0, MOST), tl.arange(0, PADDED_SIZE)
    place, has_split = split * tl.num_programs(0) + head, split < splits
    lses = tl.load(split_lse + place, has_split, float("-inf"))
    outs = tl.load(split_out + place[:, None] * SIZE + column[None, :], has_split[:, None] & (column < SIZE), 0)
    largest = tl.max(lses, 0)
    shares = tl.exp(lses - largest)
    weight = tl.sum(shares, 0)
    tl.store(out + head * SIZE + column, tl.sum(outs * shares[:, None], 0) / weight, column < SIZE)
    tl.store(lse + head, largest + tl.log(weight))
# fmt: on
