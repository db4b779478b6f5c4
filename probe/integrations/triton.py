"""Hand-written Triton kernels are checked, counted and timed, but get no binary, and tuning tries one configuration.

Triton's front end runs, so a kernel that is wrong for this card fails as it would there. LLVM, ptxas and the C
launcher only make code that nothing here would run, and are left out. Its cache is alloclab's own.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from ...devices.on_import import on_import
from ...devices.patching import Original, patch, wrap
from ...devices.torch_names import COMPILING, current
from ..compiling.kernels import kernels

RELEASES = ("triton 3.8.0",)

_DRIVER, _COMPILER = "triton.backends.nvidia.driver", "triton.backends.nvidia.compiler"
_TUNER, _CACHE = "triton.runtime.autotuner", "triton.runtime.cache"
_DESCRIPTOR_BYTES = 128  # of scratch for each program, for a tensor descriptor that a kernel makes on sm90 or later
_REGISTERS, _MOST_THREADS = 32, 1024


def install(parts: Any) -> None:
    """`parts` is a `Parts`. Importing that class here would make a cycle, through compiling/compilers.py."""
    if parts.hooks.measurement.gpu:

        @wrap("triton.runtime.jit:JITFunction.run", lazily=True)
        def check_then_run(run: Original, /, *args: Any, **kwargs: Any) -> Any:
            parts.hooks.uses(COMPILING)
            return run(*args, **kwargs)


def adapt_triton(cache_folder: str) -> None:
    """On the virtual GPU, for a job or for a workload of our own."""
    on_import(_CACHE, lambda: _use_our_cache(cache_folder))
    patch(f"{_DRIVER}:CudaUtils", _DriverCalls, lazily=True)  # it is compiled from C, against a real driver
    patch(f"{_DRIVER}:CudaLauncher", _Launcher, lazily=True)
    patch(f"{_DRIVER}:CudaDriver.get_benchmarker", lambda _: _benchmark_once, lazily=True)
    wrap(f"{_COMPILER}:CUDABackend.add_stages", lazily=True)(_stop_after_front_end)
    patch(f"{_COMPILER}:get_ptxas_version", _version, lazily=True)  # it would start ptxas
    wrap(f"{_TUNER}:Autotuner._bench", lazily=True)(_bench_until_one_works)
    patch(f"{_TUNER}:Autotuner.check_disk_cache", _tune_anyway, lazily=True)


def _version(*_: object) -> str:
    return sys.modules["triton"].__version__


def _use_our_cache(folder: str) -> None:
    os.environ["TRITON_CACHE_DIR"] = folder

    def our_cache(key: str) -> Any:
        current("triton.knobs:cache").dir = folder
        return current(f"{_CACHE}:FileCacheManager")(key)

    patch(f"{_CACHE}:get_cache_manager", our_cache)
    # It would hash hundreds of MiB of a compiler that does not run.
    on_import("triton", lambda: patch(f"{_CACHE}:triton_key", _version))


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


def _stop_after_front_end(add_stages: Original, backend: Any, stages: dict[str, Any], *args: Any) -> None:
    def describe(module: Any, metadata: dict[str, Any]) -> str:
        descriptors = str(module).count("tt.make_tensor_descriptor") if backend.target.arch >= 90 else 0
        metadata.update(name=module.get_entry_func_name(), shared=0)
        metadata.update(global_scratch_size=descriptors * _DESCRIPTOR_BYTES)
        return ""

    add_stages(backend, stages, *args)
    first = next(iter(stages))
    stages.clear()
    stages.update({first: describe, "cubin": lambda *_: b""})


def _bench_until_one_works(bench: Original, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """One configuration takes the memory that any would."""
    never = [float("inf")] * 3  # a median and two quantiles
    # `nargs` is new at each launch, and is dropped after it.
    if getattr(tuner.nargs, "tuned", False):
        return never
    times = bench(tuner, *args, **kwargs)
    if times != never:
        tuner.nargs = _TunedArguments(tuner.nargs)
    return times


def _tune_anyway(_tuner: Any, _key: object, _configs: object, tune: Callable[[], None]) -> bool:
    """A second trial must take the memory for tuning too."""
    tune()
    return False  # no stored result was used


class _TunedArguments(dict[str, Any]):
    tuned = True
