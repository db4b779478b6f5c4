"""programs.py compiled|cnn|context: what `make gpu-check` runs beside our own workloads."""

from __future__ import annotations

import itertools
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _train(model: Any, inputs: Tensor) -> None:
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        with torch.autocast("cuda", torch.float16):
            loss = model(inputs).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def compiled() -> None:
    """Inductor's buffers, and what its autotuning adds on a card."""
    blocks = [
        nn.Sequential(nn.LayerNorm(1024), nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)) for _ in range(2)
    ]
    _train(torch.compile(nn.Sequential(*blocks).cuda()), torch.randn(16, 1024, 1024, device="cuda"))


def cnn() -> None:
    """cuDNN's workspaces."""
    widths = (3, 64, 128, 256, 512)
    stages = [
        nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2))
        for before, after in itertools.pairwise(widths)
    ]
    _train(nn.Sequential(*stages).cuda(), torch.randn(32, 3, 224, 224, device="cuda"))


def context() -> None:
    """Prints the bytes in use outside the allocator, once cuBLAS, cuDNN and attention have each run."""
    x = torch.ones(1, 8, 256, 64, dtype=torch.float16, device="cuda")
    F.scaled_dot_product_attention(x, x, x)
    F.conv2d(x @ x.mT, x[..., :3, :3].contiguous())
    torch.cuda.synchronize()
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    print(total_bytes - free_bytes - torch.cuda.memory_reserved())


if __name__ == "__main__":
    {"compiled": compiled, "cnn": cnn, "context": context}[sys.argv[1]]()
