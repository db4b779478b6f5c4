"""operators.py [NAME...]: the peak of single operators at real sizes, forward and backward. A line of JSON for each.

It needs only torch, and runs on a card or as a job on the virtual GPU.
"""

from __future__ import annotations

import itertools
import json
import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

HALF, BF16, FLOAT = torch.float16, torch.bfloat16, torch.float32
Cases = dict[str, Callable[[], Any]]


def data(*shape: int, dtype: torch.dtype = FLOAT) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def leaf(*shape: int, dtype: torch.dtype = FLOAT) -> Tensor:
    return data(*shape, dtype=dtype).requires_grad_()


def ids(below: int, *shape: int) -> Tensor:
    return torch.randint(below, shape, device="cuda")


def through(layer: nn.Module, *shape: int, dtype: torch.dtype = FLOAT) -> Tensor:
    return layer.to("cuda", dtype)(leaf(*shape, dtype=dtype))


def channels_last(layer: nn.Module, *shape: int) -> Tensor:
    pictures = leaf(*shape, dtype=BF16).contiguous(memory_format=torch.channels_last)
    return layer.to("cuda", BF16, memory_format=torch.channels_last)(pictures)


def attend(dtype: torch.dtype = BF16, kv_heads: int = 16, **options: Any) -> Tensor:
    q, k, v = (leaf(4, heads, 2048, 128, dtype=dtype) for heads in (16, kv_heads, kv_heads))
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=kv_heads != 16, **options)


def attend_by(backend: SDPBackend) -> Tensor:
    with sdpa_kernel(backend):
        return attend()


def recur(kind: str, dtype: torch.dtype, trains: bool, steps: int, batch: int, *sizes: int, **options: Any) -> Tensor:
    with torch.set_grad_enabled(trains):
        layer = getattr(nn, kind)(*sizes, **options).train(trains)
        return through(layer, steps, batch, sizes[0], dtype=dtype)


def solve(name: str, *shape: int, dtype: torch.dtype = FLOAT) -> Any:
    """The diagonal is heavy, so that every solver succeeds."""
    matrices = data(*shape, dtype=dtype)
    matrices.diagonal(dim1=-2, dim2=-1).add_(shape[-1])
    if name in ("lstsq", "solve_ex"):
        return getattr(torch.linalg, name)(matrices, data(*shape[:-1], 16, dtype=dtype))
    return getattr(torch.linalg, name)(matrices, **({"full_matrices": False} if name == "svd" else {}))


def sparse_product(rows: int, entries: int, width: int) -> Tensor:
    return torch.sparse.mm(
        torch.sparse_coo_tensor(ids(rows, 2, entries), data(entries), (rows, rows)), leaf(rows, width)
    )


COMMON: Cases = {
    "product": lambda: leaf(4096, 4096) @ leaf(4096, 4096),
    "batched product": lambda: leaf(64, 512, 512, dtype=HALF) @ leaf(64, 512, 512, dtype=HALF),
    "linear": lambda: through(nn.Linear(4096, 4096), 8192, 4096, dtype=BF16),
    "attention": lambda: attend(is_causal=True),
    "attention, grouped": lambda: attend(kv_heads=4, is_causal=True),
    "attention, masked": lambda: attend(attn_mask=data(4, 1, 2048, 2048, dtype=BF16)),
    "attention, fp32": lambda: attend(FLOAT),
    "attention, dropout": lambda: attend(dropout_p=0.1),
    "attention, flash": lambda: attend_by(SDPBackend.FLASH_ATTENTION),
    "attention, efficient": lambda: attend_by(SDPBackend.EFFICIENT_ATTENTION),
    "attention, cuDNN": lambda: attend_by(SDPBackend.CUDNN_ATTENTION),
    "attention, math": lambda: attend_by(SDPBackend.MATH),
    "conv": lambda: through(nn.Conv2d(128, 128, 3, padding=1), 32, 128, 112, 112),
    "conv, fp16": lambda: through(nn.Conv2d(128, 128, 3, padding=1), 32, 128, 112, 112, dtype=HALF),
    "conv, channels last": lambda: channels_last(nn.Conv2d(128, 128, 3, padding=1), 32, 128, 112, 112),
    "conv, stem": lambda: through(nn.Conv2d(3, 64, 7, 2, 3), 128, 3, 224, 224, dtype=HALF),
    "conv, depthwise": lambda: through(nn.Conv2d(192, 192, 7, padding=3, groups=192), 64, 192, 56, 56, dtype=HALF),
    "conv, transposed": lambda: through(nn.ConvTranspose2d(256, 128, 4, 2, 1), 32, 256, 64, 64),
    "conv, 1d": lambda: through(nn.Conv1d(512, 512, 7, dilation=3), 16, 512, 8192),
    "conv, 3d": lambda: through(nn.Conv3d(32, 32, 3, padding=1), 2, 32, 96, 96, 96),
    "batch norm": lambda: through(nn.BatchNorm2d(128), 32, 128, 112, 112),
    "batch norm, channels last": lambda: channels_last(nn.BatchNorm2d(128), 32, 128, 112, 112),
    "group norm": lambda: through(nn.GroupNorm(32, 128), 32, 128, 112, 112),
    "instance norm": lambda: through(nn.InstanceNorm2d(128), 32, 128, 112, 112),
    "layer norm": lambda: through(nn.LayerNorm(4096), 16384, 4096),
    "RMS norm": lambda: through(nn.RMSNorm(4096), 16384, 4096, dtype=BF16),
    "cross entropy": lambda: F.cross_entropy(leaf(4096, 50257), ids(50257, 4096)),
    "CTC": lambda: F.ctc_loss(leaf(500, 64, 1000).log_softmax(2), ids(999, 64, 100) + 1, [500] * 64, [100] * 64),
    "embedding": lambda: F.embedding(ids(50000, 64, 1024), leaf(50000, 1024)),
    "embedding bag": lambda: F.embedding_bag(ids(10**6, 4096, 64), leaf(10**6, 64)),
    "sort": lambda: leaf(1 << 25).sort(),
    "sort, rows": lambda: leaf(256, 128256).sort(),
    "top k": lambda: leaf(256, 128256).topk(50),
    "median": lambda: leaf(1 << 25).median(),
    "cumulative sum": lambda: leaf(1 << 25).cumsum(0),
    "sum": lambda: leaf(16384, 4096).sum(0),
    "multinomial": lambda: torch.multinomial(data(256, 128256).softmax(1), 1),
    "permutation": lambda: torch.randperm(1 << 24, device="cuda"),
    "index": lambda: leaf(10**5, 256)[ids(10**5, 10**6)],
    "index add": lambda: data(10**5, 256).index_add(0, ids(10**5, 10**6), leaf(10**6, 256)),
    "nonzero": lambda: torch.ones(1 << 22, device="cuda").nonzero(),
    "bin count": lambda: ids(1000, 1 << 22).bincount(),
    "interpolate": lambda: F.interpolate(leaf(16, 64, 128, 128), scale_factor=2, mode="bilinear"),
    "grid sample": lambda: F.grid_sample(leaf(16, 64, 128, 128), leaf(16, 256, 256, 2), align_corners=True),
    "max pool": lambda: F.max_pool2d(leaf(32, 128, 112, 112), 3, 2),
    "distances": lambda: torch.cdist(leaf(8192, 128), leaf(8192, 128)),
}
# The virtual GPU does not know the workspaces of these.
UNKNOWN: Cases = {
    "FFT": lambda: torch.fft.rfft(leaf(1024, 32768)).abs(),
    "FFT, prime": lambda: torch.fft.rfft(leaf(1024, 30011)).abs(),
    "FFT, 2d": lambda: torch.fft.fft2(data(64, 1024, 1024)),
    "FFT, long": lambda: torch.fft.fft(data(1 << 26, dtype=torch.complex64)),
    "FFT, short time": lambda: torch.stft(data(64, 480000), 400, 160, window=data(400), return_complex=True),
    "unique": lambda: ids(1000, 1 << 22).unique(),
    "unique, bytes": lambda: ids(100, 1 << 22).byte().unique(return_inverse=True, return_counts=True),
    "unique, inverse": lambda: ids(1000, 1 << 22).unique(return_inverse=True, return_counts=True),
    "unique, rows": lambda: ids(100, 1 << 20, 2).unique(dim=0, return_inverse=True, return_counts=True),
    "unique, consecutive": lambda: ids(2, 1 << 22).unique_consecutive(return_inverse=True, return_counts=True),
    "masked select": lambda: data(1 << 22).masked_select(torch.ones(1 << 22, dtype=torch.bool, device="cuda")),
    "repeat interleave": lambda: torch.repeat_interleave(torch.full((1 << 20,), 4, device="cuda")),
    "sparse product": partial(sparse_product, 10**5, 2 * 10**6, 128),
    "sparse product, narrow": partial(sparse_product, 10**5, 8 * 10**6, 4),
    "sparse product, wide": partial(sparse_product, 10**5, 10**5, 1024),
    "RNN, training, long": partial(recur, "RNN", FLOAT, True, 512, 1024, 64, 256, 1),
    "GRU, training, wide inputs": partial(recur, "GRU", FLOAT, True, 256, 512, 4096, 32, 1),
    "eig 1024x1024": partial(solve, "eig", 1024, 1024),
    "eigh 2048x2048, fp64": partial(solve, "eigh", 2048, 2048, dtype=torch.float64),
}
for solver, shape in itertools.chain(
    itertools.product(("svd", "eigh", "qr", "cholesky_ex", "inv_ex", "solve_ex"), ((512, 512), (3072, 3072))),
    itertools.product(("svd", "eigh", "qr", "inv_ex"), ((64, 128, 128), (8192, 16, 16), (30000, 3, 3))),
    itertools.product(("svd", "qr", "lstsq"), ((16384, 512), (10**6, 8))),
):
    UNKNOWN[f"{solver} {'x'.join(map(str, shape))}"] = partial(solve, solver, *shape)
# Steps, batch, inputs, width and layers.
_RECURRENT = (256, 64, 512, 1024, 2), (32, 1024, 64, 256, 1), (512, 1, 2048, 128, 1), (8, 8, 4096, 4096, 3)
for kind, trains in itertools.product(("LSTM", "GRU", "RNN"), (True, False)):
    name = f"{kind}, {'training' if trains else 'inference'}"
    for sizes in _RECURRENT:
        UNKNOWN[f"{name}, {'x'.join(map(str, sizes))}"] = partial(recur, kind, FLOAT, trains, *sizes)
    UNKNOWN[f"{name}, fp16"] = partial(recur, kind, HALF, trains, *_RECURRENT[0])
    both_ways = {"bidirectional": True, "dropout": 0.1}
    UNKNOWN[f"{name}, both ways"] = partial(recur, kind, FLOAT, trains, 128, 128, 256, 256, 6, **both_ways)
# These played no part in choosing the upper estimates.
HELD_OUT: Cases = {
    "eigh 4096x64x64, fp64": partial(solve, "eigh", 4096, 64, 64, dtype=torch.float64),
    "eigh 64x600x600": partial(solve, "eigh", 64, 600, 600),
    "eigh 8192x8192": partial(solve, "eigh", 8192, 8192),
    "eigvalsh 20000x8x8": partial(solve, "eigvalsh", 20000, 8, 8),
    "svd 512x50000, fp64": partial(solve, "svd", 512, 50000, dtype=torch.float64),
    "svd 256x300x40": partial(solve, "svd", 256, 300, 40),
    "pinv 100000x64": partial(solve, "pinv", 10**5, 64),
    "slogdet 8192x8192": partial(solve, "slogdet", 8192, 8192),
    "lstsq 64x4096x64": partial(solve, "lstsq", 64, 4096, 64),
    "sparse product, large": partial(sparse_product, 10**6, 2 * 10**7, 256),
    "unique, floats": lambda: ids(10**6, 1 << 23).float().unique(return_inverse=True),
    "LSTM, inference, long": partial(recur, "LSTM", FLOAT, False, 1024, 256, 256, 512, 1),
    "LSTM, inference, projected": partial(recur, "LSTM", FLOAT, False, 256, 256, 512, 2048, 2, proj_size=256),
    "GRU, inference, long": partial(recur, "GRU", HALF, False, 512, 512, 128, 1024, 4, bidirectional=True),
    "RNN, training, long and deep": partial(recur, "RNN", FLOAT, True, 512, 512, 64, 256, 4, bidirectional=True),
    "RNN, training, long, fp16": partial(recur, "RNN", HALF, True, 2048, 512, 128, 512, 2, nonlinearity="relu"),
    "RNN, inference, long": partial(recur, "RNN", FLOAT, False, 512, 1024, 64, 256, 1),
    "LSTM, training, projected": partial(recur, "LSTM", FLOAT, True, 256, 256, 512, 2048, 2, proj_size=256),
    "RNN, training, deep": partial(recur, "RNN", FLOAT, True, 256, 256, 512, 512, 8, dropout=0.2),
}
_pick = random.Random(0).choice
for _ in range(40):
    kind, dtype, trains = _pick(("LSTM", "GRU", "RNN")), _pick((FLOAT, HALF)), _pick((True, False))
    sizes = [_pick(each) for each in ((4, 48, 300), (3, 100, 700), (8, 300, 3000), (16, 200, 1000), (1, 2, 3))]
    both_ways = _pick((True, False))
    name = f"{kind}, {'training' if trains else 'inference'}, {'x'.join(map(str, sizes))}, {dtype}, {both_ways=}"
    HELD_OUT[name] = partial(recur, kind, dtype, trains, *sizes, bidirectional=both_ways)
for _ in range(30):
    solver, dtype = _pick(("svd", "eigh", "qr", "inv_ex", "solve_ex", "pinv")), _pick((FLOAT, torch.complex128))
    batch, side = _pick(((1, 1500), (10, 400), (300, 70), (2000, 30), (5000, 5)))
    shape = batch, side * (_pick((1, 10)) if solver in ("svd", "qr", "pinv") else 1), side
    HELD_OUT[f"{solver} {'x'.join(map(str, shape))}, {dtype}"] = partial(solve, solver, *shape, dtype=dtype)
CASES = COMMON | UNKNOWN | HELD_OUT


def peak_bytes_of(case: Callable[[], Any]) -> int:
    """With cuBLAS's workspaces, so that it does not depend on the cases before it."""
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before_bytes = torch.cuda.memory_allocated()
    result = case()
    result = result[0] if isinstance(result, tuple) else result
    if result.requires_grad:
        result.float().sum().backward()
    return torch.cuda.max_memory_allocated() - before_bytes


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        peak_bytes = peak_bytes_of(CASES[name])
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        outside_bytes = total_bytes - free_bytes - torch.cuda.memory_reserved()
        print(json.dumps({"name": name, "peak_live_bytes": peak_bytes, "outside_bytes": outside_bytes}), flush=True)
