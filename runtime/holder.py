"""What holds weights or KV for a device, on it and on the host."""

from __future__ import annotations

import torch
from torch import Tensor

from .pinned import host_rows
from .ring import Copier, Ring, Traffic
from .rounding import reference
from .rounding.choice import Sample, checked_kernels
from .rounding.rounded import Kernels
from .values import runs_kernels


class Holder:
    def __init__(self, device: torch.device, dtype: torch.dtype, triton: bool) -> None:
        self.device, self.dtype = device, dtype
        self.triton = triton and runs_kernels(device)
        self.traffic = Traffic()  # KV and weights that cross to or from the host after loading
        self.host_bytes = 0  # of weights
        self.kernels: Kernels | None = None  # that read rounded weights

    def choose_kernels(self, sample: Sample) -> Kernels:
        return checked_kernels(self.device, sample) if self.triton else reference

    def device_bytes(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def ring_of(self, slots: int, slot_bytes: int) -> Ring:
        return Ring((self.device_bytes(slot_bytes) for _ in range(slots)), Copier(self.device, self.traffic))

    def host_rows(self, sizes_bytes: list[int]) -> list[Tensor]:
        self.host_bytes += sum(sizes_bytes)
        return host_rows(self, sizes_bytes, self.device)
