"""What a device computes. A virtual GPU may only allocate, and then nothing may be decided by a tensor's values."""

from __future__ import annotations

import torch

_MANY = 1 << 17  # a virtual GPU with shapes only may still compute small tensors, which steer a program


def computes_values(device: torch.device, count: int = _MANY) -> bool:
    """Whether it does for a tensor of this many numbers."""
    numbers = torch.zeros(count, dtype=torch.float32, device="cpu")
    return bool(numbers.copy_(numbers.to(device).add(2)).eq(2).all())


def runs_kernels(device: torch.device) -> bool:
    """Whether to use Triton's kernels and CUDA graphs. They compute nothing on a virtual GPU, which would ruin the
    results of one that computes the rest."""
    if device.type != "cuda":
        return False
    return not (computes_values(device) and torch.cuda.get_device_name(device).startswith("virtual "))
