"""Every name in torch that alloclab replaces, and every private one that it reads, by the feature that needs it.

Nothing is patched except through `patch` and `patched`, which take only the names below. A patch that silently missed
its target would give a wrong figure. So a torch that lacks a name of `MEASURING` is refused, and one that lacks a name
of another feature is refused when the job uses that feature.
"""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

from .device import DeviceError

MEASURING, COMPILING, RANKS = "measuring", "torch.compile and Triton", "distributed jobs"
_READ = "is only read"

_MEASURING = {
    # Under any allocator.
    "torch._C:_cuda_resetPeakMemoryStats": "a program that resets its peak must not lose ours",
    "torch._C:_accelerator_resetPeakStats": "the same",
    "torch._C:_cuda_setMemoryFraction": "a program must not lift our cap",
    "torch._C:_cuda_memoryStats": "raises under our allocators",
    "torch._C:_accelerator_getDeviceStats": "the same",
    "torch._C:_cuda_resetAccumulatedMemoryStats": "the same",
    "torch._C:_accelerator_resetAccumulatedStats": "the same",
    "torch._C:_accelerator_isAllocatorInitialized": "the same",
    "torch._C:_cuda_attach_out_of_memory_observer": "the same",
    "torch.backends.cudnn:m.CudnnModule.benchmark": "cuDNN's autotuner raises under our allocators",
    "torch._C:_CUDAGraph.capture_begin": "is refused under our allocators",
    "torch._C:_cuda_setDevice": "among several cards, allocators/caching.py takes its cap to the one that is chosen",
    "torch._C:_accelerator_setDeviceIndex": "the same",
    "torch._C:_cuda_emptyCache": "is an event of the trace",
    "torch._C:_accelerator_emptyCache": "the same; it is also made to reach our allocators",
    # In a user's job.
    "torch._C:_cuda_init": "installs the allocator just before CUDA starts",
    "torch._C:_accelerator_setAllocatorSettings": "follows or overrides a script's own settings",
    "torch.cuda.memory:_record_memory_history": "a script's history would take events from our trace",
    "torch.cuda.memory:_snapshot": "is answered from our trace",
    "torch.cuda.memory:memory_snapshot": "the same, under our allocators",
    "torch.cuda:memory_snapshot": "the same",
    "torch.cuda.memory:MemPool": "raises under our allocators",
    "torch.cuda:MemPool": "the same",
    "torch.cuda.memory:use_mem_pool": "the same",
    "torch.cuda:use_mem_pool": "the same",
    "torch:_VF.lstm": "cuDNN's recurrent layers are not emulated",
    "torch:_VF.gru": "the same",
    "torch:_VF.rnn_tanh": "the same",
    "torch:_VF.rnn_relu": "the same",
    "torch.nn:RNNBase.flatten_parameters": "the same",
    "torch:ctc_loss": "fails under a dispatch mode when its lengths are on the host",
    "torch:Tensor.__bool__": "in a second run, a placeholder gets its other answer",
    "torch:Tensor.__int__": "the same",
    "torch:Tensor.item": "the same",
    "torch.cuda:CUDAGraph.capture_begin": (
        "is refused under our allocators; on the virtual GPU, notes what the graph writes"
    ),
    "torch.cuda:CUDAGraph.capture_end": "the same",
    "torch.cuda:CUDAGraph.replay": "what the graph writes becomes unknown",
    "torch.distributed.launcher.api:launch_agent": "starts only the chosen rank",
    "torch.multiprocessing.spawn:start_processes": "the same",
    "torch.multiprocessing:start_processes": "the same",
    "torch.nn:DataParallel.__init__": "over several cards it is refused",
    "torch.autograd:_engine_run_backward": "optimizers that step inside a backward pass count once",
    "torch.nn:Module.train": "shows that an evaluation begins",
    "torch:save": "shows that the job saves",
    "torch.distributed.checkpoint:save": "the same",
    "torch.utils.data:DataLoader.__init__": "a loader that is never read is work that was not seen",
    "torch.utils.data.dataloader:_BaseDataLoaderIter.__init__": "an epoch begins",
    "torch.utils.data.dataloader:_BaseDataLoaderIter._reset": "the same",
    "torch.utils.data.dataloader:_BaseDataLoaderIter.__next__": "an epoch is shortened to its largest batches",
    "torch.nn.init:_no_grad_trunc_normal_": "it reads the numbers that it draws, so it is put off as a whole",
    "torch:Tensor.numpy": "it reads a weight's memory without an operator",
    "torch:Tensor.tolist": "the same",
    "torch.autograd.function:FunctionCtx.save_for_backward": "remembers the line of a function's forward",
    "torch.autograd.function:BackwardCFunction.apply": "charges its backward to that line",
    "torch.autograd.function:BackwardCFunction.apply_boxed": "the same",
    "torch.cuda.graphs:CUDAGraph.replay": "a replayed graph's work is not seen, so its step gets no estimate of time",
    "torch._dynamo.convert_frame:_compile": "shows that the job compiles",
    "triton.runtime.jit:JITFunction.run": "the same",
    **dict.fromkeys(
        (
            "torch._C:DisableTorchFunction",
            "torch._C:DispatchKey.CompositeImplicitAutograd",
            "torch._C:_TorchDispatchModeKey",
            "torch._C:_autograd._disable_profiler",
            "torch._C:_autograd._enable_profiler",
            "torch._C:_autograd._prepare_profiler",
            "torch._C:_construct_storage_from_data_pointer",
            "torch._C:_cuda_clearCublasWorkspaces",
            "torch._C:_cuda_getCurrentRawStream",
            "torch._C:_cuda_getDeviceCount",
            "torch._C:_cuda_getMemoryFraction",
            "torch._C:_cuda_memorySnapshot",
            "torch._C:_current_autograd_node",
            "torch._C:_disabled_torch_dispatch_impl",
            "torch._C:_dispatch_has_kernel",
            "torch._C:_dispatch_has_kernel_for_dispatch_key",
            "torch._C:_dispatch_keys",
            "torch._C:_get_dispatch_mode",
            "torch._C:_has_storage",
            "torch._C:_profiler._EventType.Allocation",
            "torch._C:_set_only_lift_cpu_tensors",
            "torch._ops:HigherOrderOperator",
            "torch._C:_autograd._get_sequence_nr",
            "torch.cuda:_is_in_bad_fork",
            "torch.cuda:_lazy_call",
            "torch.utils._python_dispatch:_disable_current_modes",
            "torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
            "torch.utils._python_dispatch:_pop_mode",
            "torch.utils._python_dispatch:_push_mode",
            "torch:ops.aten.add.Tensor._op_dk",
            "torch:ops.aten.add.Tensor._schema",
        ),
        _READ,
    ),
}
_COMPILING = {
    "triton.backends.nvidia.driver:CudaUtils": "is compiled from C, against a real driver",
    "triton.backends.nvidia.driver:CudaLauncher": "the same",
    "triton.backends.nvidia.driver:CudaDriver.get_benchmarker": "launches a kernel hundreds of times",
    "triton.backends.nvidia.compiler:CUDABackend.add_stages": (
        "LLVM and ptxas take most of the time, and change no memory"
    ),
    "triton.backends.nvidia.compiler:get_ptxas_version": "starts ptxas",
    "triton.runtime.autotuner:Autotuner._bench": "one configuration takes the memory that any would",
    "triton.runtime.autotuner:Autotuner.check_disk_cache": "a second trial must take the memory for tuning too",
    "torch._inductor.runtime.triton_heuristics:CachingAutotuner.precompile": "compiling a kernel changes no memory",
    "torch._inductor.runtime.triton_heuristics:CachingAutotuner.run": "launches a kernel that was not compiled",
    "torch._inductor.fx_passes.pad_mm:get_cached_should_pad": "padding a matrix product is decided by timing it",
    "torch._inductor.fx_passes.pad_mm:is_mm_compute_bound": "asks for clock rates, which the virtual GPU does not have",
    "torch._inductor.select_algorithm:AlgorithmSelectorCache.__call__": (
        "max-autotune times each way to do a matrix product"
    ),
    "torch._dynamo.guards:CheckFunctionManager.__init__": "before 2.10, guards must be made under our dispatch modes",
    "torch._dynamo.trace_rules:check": "Dynamo must not compile the trial's own frames",
    "torch._inductor.runtime.cache_dir_utils:cache_dir": "a script may point it at the user's own cache",
    "torch._inductor.runtime.cache_dir_utils:default_cache_dir": "the same",
    "torch._inductor.runtime.cache_dir_utils:triton_cache_dir": "the same",
    "triton.runtime.cache:get_cache_manager": "the same",
    "triton.runtime.cache:triton_key": "hashes hundreds of MiB of a compiler that does not run",
    "torch._inductor.scheduler:Scheduler.speedup_by_combo_kernel": (
        "vLLM has Inductor time kernels to decide, and nothing runs"
    ),
    "torch._C:_dynamo.eval_frame._FrameExecStrategy": _READ,
    "torch._C:_dynamo.eval_frame.set_code_exec_strategy": _READ,
    "triton.knobs:cache": _READ,
    "triton.runtime.cache:FileCacheManager": _READ,
}
_RANKS = {
    "torch.distributed:broadcast_object_list": "no other rank sends objects",
    "torch.distributed:scatter_object_list": "the same",
    "torch.distributed:recv_object_list": "the same",
    "torch.distributed.distributed_c10d:broadcast_object_list": "the same",
    "torch.distributed.distributed_c10d:scatter_object_list": "the same",
    "torch.distributed.distributed_c10d:recv_object_list": "the same",
    "torch.distributed.checkpoint.default_planner:_validate_global_plan": "a checkpoint has only this rank's shards",
    "torch.distributed.distributed_c10d:_new_process_group_helper": (
        "learns the rank, and gives the group a store that waits for no one"
    ),
    "torch.distributed:ProcessGroup.split_group": "tells the virtual NCCL the new group's size",
    "torch.distributed.distributed_c10d:ProcessGroupGloo": "would connect to the other ranks",
    "torch.distributed.pipelining.stage:PipelineStage._warmup_forward_vote": "later stages have not run yet",
    "torch.distributed.pipelining.stage:PipelineStage._warmup_backward_result": "the same",
    "torch.distributed.pipelining.stage:PipelineStage._recv_meta": "the same",
    "torch.distributed.pipelining.stage:PipelineStage._send_meta": "the same",
    "torch.distributed.pipelining.stage:PipelineStage._shape_inference": "the same, in releases that have no vote",
    "torch.distributed.rpc:init_rpc": "is refused",
    "torch.distributed:TCPStore": "would wait for the other ranks",
    "torch.distributed.rendezvous:TCPStore": "the same",
    "torch.distributed.rendezvous:FileStore": "the same",
    "torch.nn.parallel.distributed:DistributedDataParallel._pre_forward": "frees its first buckets in time",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group:foreach_reduce": "shows which blocks are whole gradients",
    "torch.distributed.fsdp._runtime_utils:_reduce_grad": "the same",
    "torch._C._distributed_c10d:FakeProcessGroup": _READ,
    "torch._C._distributed_c10d:_create_work_from_future": _READ,
    "torch.distributed:ProcessGroup.unbox": _READ,
}
_LEVERS = {
    "torch.optim:Optimizer.__init__": "levers act when the job makes its optimizer",
    "torch.optim:Adam.__init__": "adam8bit makes bitsandbytes' optimizer in its place",
    "torch.optim:AdamW.__init__": "the same",
    "torch:autocast.__init__": "the autocast lever yields to the job's own",
}
FEATURES = {MEASURING: _MEASURING | _LEVERS, COMPILING: _COMPILING, RANKS: _RANKS}

# What earlier releases call the same thing.
_EARLIER = {
    "torch._C:_accelerator_setAllocatorSettings": "torch._C:_cuda_cudaCachingAllocator_set_allocator_settings",
    "triton.runtime.cache:triton_key": "triton.compiler.compiler:triton_key",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group:foreach_reduce": (
        "torch.distributed._composable.fsdp._fsdp_param_group:foreach_reduce"
    ),
}
# A release that lacks one of these also lacks what it is needed for.
_IN_SOME_RELEASES = (
    "torch._C:_accelerator_emptyCache",
    "torch._C:_accelerator_getDeviceStats",
    "torch._C:_accelerator_isAllocatorInitialized",
    "torch._C:_accelerator_resetAccumulatedStats",
    "torch._C:_accelerator_resetPeakStats",
    "torch._C:_accelerator_setDeviceIndex",
    "torch._C:_cuda_getMemoryFraction",
    "torch.autograd.function:BackwardCFunction.apply_boxed",
    "torch.distributed:ProcessGroup.split_group",
    *(name for name in _RANKS if "PipelineStage" in name),
)

_lacking: dict[str, str] = {}  # a name that was asked for and is missing -> its feature


def _resolves(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return False
    return True


def _in_this_release(name: str) -> str | None:
    return next(filter(_resolves, (name, _EARLIER.get(name, name))), None)


def exists(name: str) -> bool:
    return _in_this_release(name) is not None


def _refusal(names: list[str], feature: str) -> DeviceError:
    listed = ", ".join(name.replace(":", ".") for name in names[:3])
    cure = "Use torch 2.8 to 2.16" if feature == COMPILING else "Use torch 2.5 to 2.16"
    version = sys.modules["torch"].__version__
    return DeviceError(f"torch {version} lacks {listed}, which alloclab needs for {feature}. {cure}")


def require(feature: str, *, loaded_only: bool = True) -> None:
    """For a CUDA build that is imported. Modules that are slow to import are checked when they are patched."""
    names = [name for name in FEATURES[feature] if not loaded_only or name.partition(":")[0] in sys.modules]
    missing = [name for name in names if not exists(name) and name not in _IN_SOME_RELEASES]
    if missing := missing or [name for name in _lacking if _lacking[name] == feature]:
        raise _refusal(missing, feature)


def _find(name: str) -> str | None:
    """None for a name that this release can do without, at least until the job uses its feature."""
    if (found := _in_this_release(name)) or name in _IN_SOME_RELEASES:
        return found
    feature = next((feature for feature, names in FEATURES.items() if name in names), MEASURING)
    if feature == MEASURING:
        raise _refusal([name], feature)
    _lacking[name] = feature
    return None


def current(name: str) -> Any:
    """What the name stands for now, for a patch that wraps it. None if `patch` would pass over it."""
    return (found := _find(name)) and pkgutil.resolve_name(found)


def patch(name: str, value: Any) -> None:
    """For the rest of the process."""
    if not any(name in names for names in FEATURES.values()):
        raise KeyError(f"{name} is not in torch_names.FEATURES")
    if not (found := _find(name)):
        return
    inner = getattr(current(name), "__wrapped__", None)
    if inner and isinstance(value, FunctionType):  # Dynamo reads this of torch's context managers as it is imported
        vars(value).setdefault("__wrapped__", inner)
    module, _, path = found.partition(":")
    owner, _, attribute = path.rpartition(".")
    setattr(pkgutil.resolve_name(f"{module}:{owner}"), attribute, value)


@contextmanager
def patched(name: str, value: Any) -> Iterator[None]:
    original = current(name)
    patch(name, value)
    try:
        yield
    finally:
        patch(name, original)
