"""RAPIDS RMM's pool: the real one on a card, our model of its policy on the virtual GPU."""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ..devices import Device
from ..devices.units import format_bytes
from .core import core
from .interface import AllocatorError, Functions
from .pluggable import Pluggable

_ALIGNMENT = 256


def torch_plugin_path() -> Path:
    """The library behind `rmm.allocators.torch`. Going to it directly puts our wrapper in between."""
    spec = importlib.util.find_spec("rmm")
    if spec is None or spec.origin is None:
        raise AllocatorError("RMM is not installed: pip install rmm-cu13, or rmm-cu12 with a CUDA 12 build of torch")
    path = Path(spec.origin).parent / "librmm" / "_torch_allocator.so"
    if not path.is_file():
        raise AllocatorError(f"{path} is missing. The PyPI package `rmm` is a placeholder: install rmm-cu13 instead")
    return path


@dataclass
class RmmPool(Pluggable):
    name = "rmm"
    serves_several_cards = True
    initial_fraction: float = 1.0  # of the cap; below 1 the pool grows on demand

    def __post_init__(self) -> None:
        if type(self.initial_fraction) not in (int, float) or not 0 <= self.initial_fraction <= 1:
            raise ValueError(f"initial_fraction must be a number from 0 to 1, not {self.initial_fraction!r}")
        self._real: Any = None

    def check(self, device: Device) -> None:
        if device.kind == "cuda":
            torch_plugin_path()

    def source(self, device: Device) -> Literal["real", "model"]:
        return "real" if device.kind == "cuda" else "model"

    def open_pool(self, cap_bytes: int) -> Functions:
        maximum = cap_bytes // _ALIGNMENT * _ALIGNMENT
        initial = int(maximum * self.initial_fraction) // _ALIGNMENT * _ALIGNMENT
        if self.source(self.device) == "real":
            return self._open_real(initial, maximum)
        if not core().rmm_model_open(initial, maximum):
            raise AllocatorError(f"the card refused a pool of {format_bytes(initial)}: lower utilization")
        return Functions(core().rmm_model_allocate, core().rmm_model_deallocate, core().rmm_model_largest_free)

    def _open_real(self, initial_bytes: int, maximum_bytes: int) -> Functions:
        mr = importlib.import_module("rmm.mr")
        try:
            self._real = mr.PoolMemoryResource(
                mr.CudaMemoryResource(), initial_pool_size=initial_bytes, maximum_pool_size=maximum_bytes
            )
        except (MemoryError, RuntimeError) as error:  # RMM words a driver that is too old as out of memory, too
            raise AllocatorError(
                f"RMM could not make a pool of {format_bytes(initial_bytes)}. Lower utilization, and check that the "
                f"RMM package (cu12 or cu13) suits the driver. RMM said: {error}"
            ) from error
        mr.set_current_device_resource(self._real)
        plugin = ctypes.CDLL(str(torch_plugin_path()))
        return Functions(plugin.allocate, plugin.deallocate)

    def close_pool(self) -> None:
        if self._real is not None:
            mr = importlib.import_module("rmm.mr")
            mr.set_current_device_resource(mr.CudaMemoryResource())
            self._real = None
        core().rmm_model_close()

    def reserved_bytes(self) -> int:
        return core().rmm_model_pool_size() if self._real is None else self._real.pool_size()
