"""Times each Triton kernel on a card, at Llama 3.1 8B's shapes. Prints a line of JSON for each, which `speed` reads."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from triton.testing import do_bench

from alloclab.runtime.rounding import reference, triton_kernels
from alloclab.runtime.rounding.formats import KV_BITS, Rounding, kv_roundings
from alloclab.runtime.rounding.rounded import Kernels, Rounded

_TOKENS, _HEADS, _KV_HEADS, _HEAD_SIZE = 65536, 32, 8, 128
_WEIGHTS = {"gate_up": (28672, 4096), "down": (4096, 14336), "out": (4096, 4096)}
_ROUNDINGS = {"int8": Rounding.symmetric(8), "int4": Rounding(4, 8, 128)}


class Case(NamedTuple):
    name: str
    read: list[Rounded]
    rounded: Callable[[Kernels], Tensor]
    exact: Callable[[], Tensor]  # the operator that transformers calls for the same work, in 16 bits


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float16, device="cuda")


def _rounded(numbers: Tensor, rounding: Rounding) -> Rounded:
    rows, columns = numbers.shape
    codes = numbers.new_empty(rows, columns * rounding.bits // 8, dtype=torch.uint8)
    matrix = Rounded(rounding, reference, codes, numbers.new_empty(rows, columns // (rounding.group or columns)))
    matrix.assign(numbers)
    return matrix


def _attention(kv_format: str) -> Case:
    q, kv = _random(1, _HEADS, _HEAD_SIZE), _random(2, _TOKENS, _KV_HEADS * _HEAD_SIZE)
    keys, values = map(_rounded, kv, kv_roundings(kv_format, _HEAD_SIZE))
    k, v = kv.view(2, 1, _TOKENS, _KV_HEADS, _HEAD_SIZE).transpose(2, 3).contiguous()
    return Case(
        f"attention over {_TOKENS:,} keys, {kv_format}",
        [keys, values],
        lambda kernels: kernels.attend(q, keys, values)[0],
        lambda: F.scaled_dot_product_attention(q[:, :, None], k, v, enable_gqa=True),
    )


def _product(name: str, weight_format: str) -> Case:
    rows, columns = _WEIGHTS[name]
    x, exact = _random(1, columns), _random(rows, columns).mul_(0.02)
    weight = _rounded(exact, _ROUNDINGS[weight_format])
    return Case(
        f"product with {name}, {weight_format}",
        [weight],
        lambda kernels: kernels.product(x, weight, None, None),
        lambda: F.linear(x, exact),
    )


def _cases() -> Iterator[Case]:
    yield from map(_attention, KV_BITS)
    yield from (_product(name, weight_format) for weight_format in _ROUNDINGS for name in _WEIGHTS)


def _seconds(work: Callable[[], Tensor]) -> float:
    """The median, with the card's cache flushed before each call."""
    milliseconds: Any = do_bench(work, return_mode="median")
    return milliseconds / 1000


def measure(case: Case) -> dict[str, Any]:
    found, expected = case.rounded(triton_kernels).float(), case.rounded(reference).float()
    return {
        "name": case.name,
        "read_bytes": sum(matrix.codes.nbytes + matrix.scales.nbytes for matrix in case.read),
        "error": ((found - expected).abs().max() / expected.abs().max()).item(),
        "kernel_s": _seconds(lambda: case.rounded(triton_kernels)),
        "reference_s": _seconds(lambda: case.rounded(reference)),
        "exact_s": _seconds(case.exact),
    }


if __name__ == "__main__":
    for each in _cases():
        print(json.dumps(measure(each)), flush=True)
