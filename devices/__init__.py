"""Where a trial runs: a real GPU, the virtual GPU or the CPU. Importing this package does not import torch."""

from .device import Device, DeviceError

__all__ = ["Device", "DeviceError"]
