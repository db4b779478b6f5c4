"""Hand-written Triton kernels on the virtual GPU.

Triton's front end runs, so a kernel that is wrong for this card fails as it would there. LLVM, ptxas and the C
launcher only make code that nothing here would run, and are left out.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from ...devices.torch_names import current, patch
from ..torch_import import on_import
from .kernels import kernels

_DRIVER, _COMPILER, _TUNER = (
    "triton.backends.nvidia.driver",
    "triton.backends.nvidia.compiler",
    "triton.runtime.autotuner",
)
_DESCRIPTOR_BYTES = 128  # of scratch for each program, for a tensor descriptor that a kernel makes on sm90 or later
_REGISTERS, _MOST_THREADS = 32, 1024


def adapt_triton() -> None:
    on_import(_DRIVER, _replace_driver)
    on_import(_COMPILER, _stop_after_front_end)
    on_import(_TUNER, _tune_one_configuration)


class _DriverCalls:
    def get_device_properties(self, device: int) -> dict[str, int]:
        card = torch.cuda.get_device_properties(device)
        return {
            "max_shared_mem": card.shared_memory_per_block_optin,
            "max_num_regs": card.regs_per_multiprocessor,
            "multiprocessor_count": card.multi_processor_count,
            "warpSize": card.warp_size,
            **dict.fromkeys(("sm_clock_rate", "mem_clock_rate", "mem_bus_width"), 0),  # the virtual GPU claims none
        }

    def load_binary(self, *_: object) -> tuple[int, int, int, int, int]:
        """The handles of the module and the function, then its registers, its spills and its most threads."""
        return 1, 1, _REGISTERS, 0, _MOST_THREADS

    def unload_module(self, _module: int) -> None:
        pass


class _Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        self._function, self._scratch_bytes = source.fn, metadata.global_scratch_size * metadata.num_ctas

    def __call__(self, x: int, y: int, z: int, stream: int, *rest: Any) -> None:
        _function, _metadata, _launch_metadata, _on_enter, _on_exit, *arguments = rest
        if self._scratch_bytes:
            allocate = current("triton.runtime._allocation:_allocator").get()
            allocate(x * y * z * self._scratch_bytes, _DESCRIPTOR_BYTES, stream)
        kernels.launch(self._function, dict(zip(self._function.arg_names, arguments, strict=False)), stream)


def _benchmark_once(call: Callable[[], object], quantiles: Any = None, **_: object) -> float | list[float]:
    """Takes the memory that Triton's benchmark does: a buffer to flush the card's cache, beside the call's own."""
    _flush = current("triton.runtime:driver").active.get_empty_cache_for_benchmark()
    call()
    return [1.0] * len(quantiles) if quantiles else 1.0


def _replace_driver() -> None:
    patch(f"{_DRIVER}:CudaUtils", _DriverCalls)
    patch(f"{_DRIVER}:CudaLauncher", _Launcher)
    patch(f"{_DRIVER}:CudaDriver.get_benchmarker", lambda _: _benchmark_once)


def _stop_after_front_end() -> None:
    add_stages = current(f"{_COMPILER}:CUDABackend.add_stages")

    def add_empty_stages(backend: Any, stages: dict[str, Any], *args: Any) -> None:
        def describe(module: Any, metadata: dict[str, Any]) -> str:
            descriptors = str(module).count("tt.make_tensor_descriptor") if backend.target.arch >= 90 else 0
            metadata.update(name=module.get_entry_func_name(), shared=0)
            metadata.update(global_scratch_size=descriptors * _DESCRIPTOR_BYTES)
            return ""

        add_stages(backend, stages, *args)
        first = next(iter(stages))
        stages.clear()
        stages.update({first: describe, "cubin": lambda *_: b""})

    patch(f"{_COMPILER}:CUDABackend.add_stages", add_empty_stages)
    patch(f"{_COMPILER}:get_ptxas_version", lambda *_: sys.modules["triton"].__version__)


def _tune_one_configuration() -> None:
    bench = current(f"{_TUNER}:Autotuner._bench")
    never = [float("inf")] * 3  # a median and two quantiles

    def bench_until_one_works(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        # `nargs` is new at each launch, and is dropped after it.
        if getattr(tuner.nargs, "tuned", False):
            return never
        times = bench(tuner, *args, **kwargs)
        if times != never:
            tuner.nargs = _TunedArguments(tuner.nargs)
        return times

    def tune_anyway(_tuner: Any, _key: object, _configs: object, tune: Callable[[], None]) -> bool:
        tune()
        return False  # no stored result was used

    patch(f"{_TUNER}:Autotuner._bench", bench_until_one_works)
    patch(f"{_TUNER}:Autotuner.check_disk_cache", tune_anyway)


class _TunedArguments(dict[str, Any]):
    tuned = True
