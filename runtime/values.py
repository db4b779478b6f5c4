"""Whether a device computes. A virtual GPU may only allocate, and then nothing may be decided by a tensor's values."""

from __future__ import annotations

import torch


def computes_values(device: torch.device) -> bool:
    number = torch.ones(1, device="cpu")
    number.copy_(number.to(device).add_(1))
    return number.item() == 2
