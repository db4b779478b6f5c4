"""What single operators take on a card. A line of JSON for each. It needs only torch.

A kernel is timed in a CUDA graph, so its time is the card's alone. Its inputs are in L2 if they fit there.
"""

from __future__ import annotations

import itertools
import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

BF16, MIB = torch.bfloat16, 1 << 20


def data(*shape: int, dtype: torch.dtype = BF16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def report(name: str, seconds: float, **sizes: Any) -> None:
    print(json.dumps({"name": name, **sizes, "us": round(seconds * 1e6, 2)}), flush=True)


def wall_s(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def card_s(work: Callable[[], Any], calls: int = 10) -> float:
    work()
    graph, (start, end) = torch.cuda.CUDAGraph(), (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.stream(torch.cuda.Stream()):
        work()
        torch.cuda.synchronize()
        graph.capture_begin()
        for _ in range(calls):
            work()
        graph.capture_end()
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    torch.cuda.empty_cache()
    return start.elapsed_time(end) / 1e3 / calls


def products() -> None:
    weights = (768, 768), (3072, 768), (4096, 4096), (14336, 4096), (4096, 14336), (50257, 768)
    for dtype, rows, (out, inner) in itertools.product((BF16, torch.float32), (1, 32, 512, 8192), weights):
        work = partial(F.linear, data(rows, inner, dtype=dtype), data(out, inner, dtype=dtype))
        report("linear", card_s(work), dtype=str(dtype), rows=rows, out=out, inner=inner)


def convolutions() -> None:
    """fp32 runs in TF32, which is PyTorch's default for convolutions."""
    layers = [(3, 64, 224, 7, 2, 1), (64, 64, 56, 3, 1, 1), (64, 256, 56, 1, 1, 1), (256, 256, 14, 3, 1, 1)]
    layers += [(512, 2048, 7, 1, 1, 1), (512, 512, 28, 3, 1, 1), (96, 96, 56, 7, 1, 96), (240, 240, 28, 3, 1, 240)]
    layouts = torch.contiguous_format, torch.channels_last
    for dtype, layout, layer in itertools.product((BF16, torch.float32), layouts, layers):
        before, after, side, kernel, stride, groups = layer
        x = data(128, before, side, side, dtype=dtype).contiguous(memory_format=layout)
        weight = data(after, before // groups, kernel, kernel, dtype=dtype).contiguous(memory_format=layout)
        how = [stride] * 2, [kernel // 2] * 2, [1, 1], False, [0, 0], groups
        forward = partial(torch.convolution, x, weight, None, *how)
        backward = partial(torch.ops.aten.convolution_backward, forward(), x, weight, None, *how, [True, True, False])
        sizes = {"dtype": str(dtype), "layout": str(layout), "x": x.shape, "weight": weight.shape, "stride": stride}
        report("convolution", card_s(forward), **sizes)
        report("convolution backward", card_s(backward), **sizes)


def attention() -> None:
    shapes = (64, 197, 197), (32, 512, 512), (4, 2048, 2048), (1, 16384, 16384), (1, 1, 4096), (1, 1, 65536)
    for (batch, queries, keys), size, causal in itertools.product(shapes, (64, 128), (False, True)):
        if queries > 1 or not causal:
            q, k, v = (data(batch, 32, tokens, size) for tokens in (queries, keys, keys))
            work = partial(F.scaled_dot_product_attention, q, k, v, is_causal=causal)
            report("attention", card_s(work), q=q.shape, k=k.shape, causal=causal)


def elementwise() -> None:
    operators: dict[str, Callable[[Tensor, Tensor], Any]] = {
        "add": torch.add,
        "add a row": lambda x, y: x + y[0],
        "gelu": lambda x, _: F.gelu(x),
        "to fp32": lambda x, _: x.float(),
        "transpose": lambda x, _: x.t().contiguous(),
        "softmax": lambda x, _: x.softmax(1),
        "layer norm": lambda x, _: F.layer_norm(x, (1024,)),
        "sum of rows": lambda x, _: x.sum(0),
        "cat": lambda x, y: torch.cat((x, y)),
    }
    for rows, (name, operator) in itertools.product((2, 1024, 8192, 262144), operators.items()):
        report(name, card_s(partial(operator, data(rows, 1024), data(rows, 1024))), x=(rows, 1024))


def host() -> None:
    x, layer = data(8, 64), torch.nn.Linear(64, 64).to("cuda", BF16)
    calls = {"view": x.t, "add": lambda: x + x, "product": lambda: x @ x.t(), "Linear with autograd": lambda: layer(x)}
    for name, call in calls.items():
        report(f"the host's part of {name}", statistics.median(wall_s(call) for _ in range(2000)))
    for pinned in (True, False):
        source, target = torch.ones(256 * MIB, dtype=torch.uint8, pin_memory=pinned), data(128 * MIB).view(torch.uint8)
        for name, copy in (
            ("to the card", partial(target.copy_, source)),
            ("to the host", partial(source.copy_, target)),
        ):
            report(f"copy {name}", min(wall_s(copy) for _ in range(3)), bytes=256 * MIB, pinned=pinned)


if __name__ == "__main__":
    for part in (host, products, convolutions, attention, elementwise):
        part()
