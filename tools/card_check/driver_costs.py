"""What the driver's calls for mapping memory take on this card, by call and by handle, and what a mapping holds."""

from __future__ import annotations

import ctypes
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from ctypes import byref, c_int, c_uint64
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from alloclab.devices import Device, DeviceError
from alloclab.devices.units import MIB

_HANDLES, _SIZES = 64, (2 * MIB, 16 * MIB, 64 * MIB)
_VIEWS = 200  # of all the smallest handles, to see what the driver's tables take
_PROPERTIES = (c_int * 8)(1, 0, 1, 0)  # pinned, on the first card
_ACCESS = (c_int * 3)(1, 0, 3)  # the first card reads and writes


def _call_us(name: str, *arguments: Any) -> float:
    function = getattr(ctypes.CDLL("libcuda.so.1"), name)
    arguments = tuple(c_uint64(each) if isinstance(each, int) else each for each in arguments)
    start = time.perf_counter()
    status = function(*arguments)
    seconds = time.perf_counter() - start
    if status:
        raise DeviceError(f"{name} failed with CUDA error {status}")
    return seconds * 1e6


def _costs_us(size: int, views: int) -> dict[str, float]:
    """Medians over the handles. The second mappings get their access, and are unmapped, in one call each."""
    base, handles, all_bytes = c_uint64(), [c_uint64() for _ in range(_HANDLES)], _HANDLES * size
    _call_us("cuMemAddressReserve", byref(base), (1 + views) * all_bytes, 0, 0, 0)
    first, *others = (base.value + view * all_bytes for view in range(1 + views))
    addresses = range(first, first + all_bytes, size)

    def map_all(start: int) -> list[float]:
        return [_call_us("cuMemMap", start + index * size, size, 0, each, 0) for index, each in enumerate(handles)]

    times = {
        "create": [_call_us("cuMemCreate", byref(handle), size, _PROPERTIES, 0) for handle in handles],
        "map": map_all(first),
        "set access": [_call_us("cuMemSetAccess", address, size, _ACCESS, 1) for address in addresses],
    }
    free_before = _free_bytes()
    times["map again"] = [each for start in others for each in map_all(start)]
    times["set access, a handle in one call"] = [
        _call_us("cuMemSetAccess", start, all_bytes, _ACCESS, 1) / _HANDLES for start in others
    ]
    tables_bytes = free_before - _free_bytes()
    times["unmap, a handle in one call"] = [_call_us("cuMemUnmap", start, all_bytes) / _HANDLES for start in others]
    times["unmap"] = [_call_us("cuMemUnmap", address, size) for address in addresses]
    times["release"] = [_call_us("cuMemRelease", handle) for handle in handles]
    _call_us("cuMemAddressFree", base, (1 + views) * all_bytes)
    medians = {f"{name}, µs": statistics.median(each) for name, each in times.items()}
    return medians | {"bytes of the card for each MiB mapped again": tables_bytes / (views * all_bytes / MIB)}


def _free_bytes() -> int:
    import torch

    return torch.cuda.mem_get_info()[0]


def _measure() -> list[dict[str, float]]:
    _free_bytes()  # makes the context
    return [_costs_us(size, _VIEWS * _SIZES[0] // size) for size in _SIZES]


def check_driver(card: Device) -> int:
    """In a process of its own, whose context is gone before the trials start."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        columns = process.submit(_measure).result()
    table = Table("", *(f"handles of {size // MIB} MiB" for size in _SIZES), box=box.MARKDOWN)
    for name in columns[0]:
        table.add_row(name, *(f"{column[name]:.1f}" for column in columns))
    Console(width=160, markup=False).print(card.label, table, sep="\n")
    return 0
