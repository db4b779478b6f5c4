"""How the releases of torch, and of the Triton that comes with it, differ in the names that alloclab patches or reads.

A torch that lacks a name of `MEASURING` is refused. One that lacks a name of another feature is refused when the job
uses that feature.
"""

from __future__ import annotations

import pkgutil
import sys
from typing import Any

from .device import DeviceError

MEASURING, COMPILING, RANKS = "measuring", "torch.compile and Triton", "distributed jobs"

# The feature that needs a name, by how the name begins. The first match holds.
_FEATURES = {
    # These show that the job uses a feature, or keep its other ranks from starting.
    MEASURING: ("torch._dynamo.convert_frame:", "triton.runtime.jit:", "torch.distributed.launcher."),
    COMPILING: ("torch._dynamo", "torch._inductor", "torch._C:_dynamo", "triton"),
    RANKS: ("torch.distributed", "torch.nn.parallel.distributed", "torch._C._distributed_c10d"),
}
# Private names that are used without `current`, or too late for a refusal.
READ = (
    "torch._C._distributed_c10d:FakeProcessGroup",
    "torch._C._distributed_c10d:_create_work_from_future",
    "torch._C:DisableTorchFunction",
    "torch._C:DispatchKey.CompositeImplicitAutograd",
    "torch._C:_TorchDispatchModeKey",
    "torch._C:_are_functorch_transforms_active",
    "torch._C:_autograd._disable_profiler",
    "torch._C:_autograd._enable_profiler",
    "torch._C:_autograd._get_sequence_nr",
    "torch._C:_autograd._prepare_profiler",
    "torch._C:_construct_storage_from_data_pointer",
    "torch._C:_cuda_clearCublasWorkspaces",
    "torch._C:_cuda_getCurrentRawStream",
    "torch._C:_cuda_getDeviceCount",
    "torch._C:_cuda_hasPrimaryContext",
    "torch._C:_cuda_memorySnapshot",
    "torch._C:_cuda_resetAccumulatedMemoryStats",
    "torch._C:_current_autograd_node",
    "torch._C:_disabled_torch_dispatch_impl",
    "torch._C:_dispatch_has_kernel",
    "torch._C:_dispatch_has_kernel_for_dispatch_key",
    "torch._C:_dispatch_keys",
    "torch._C:_dynamo.eval_frame._FrameExecStrategy",
    "torch._C:_get_dispatch_mode",
    "torch._C:_has_storage",
    "torch._C:_profiler._EventType.Allocation",
    "torch._C:_select_conv_backend",
    "torch._C:_set_only_lift_cpu_tensors",
    "torch._compile:_disable_dynamo",
    "torch._ops:HigherOrderOperator",
    "torch.cuda:_is_in_bad_fork",
    "torch.cuda:_lazy_call",
    "torch.distributed:ProcessGroup.unbox",
    "torch.utils._python_dispatch:_disable_current_modes",
    "torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
    "torch.utils._python_dispatch:_pop_mode",
    "torch.utils._python_dispatch:_push_mode",
    "torch.utils._pytree:tree_map",
    "torch.utils.data._utils.pin_memory:pin_memory",
    "torch:ops.aten.add.Tensor._op",
    "torch:ops.aten.add.Tensor._op_dk",
    "torch:ops.aten.add.Tensor._schema",
    "triton.knobs:cache",
    "triton.runtime.cache:FileCacheManager",
)
# What earlier releases call the same thing.
_EARLIER = {
    "torch._C:_accelerator_setAllocatorSettings": "torch._C:_cuda_cudaCachingAllocator_set_allocator_settings",
    "triton.runtime.cache:triton_key": "triton.compiler.compiler:triton_key",
}
# A release that lacks a name that begins so also lacks what it is needed for.
IN_SOME_RELEASES = (
    "torch._C:_accelerator_emptyCache",
    "torch._C:_accelerator_resetPeakStats",
    "torch._C:_accelerator_setDeviceIndex",
    "torch._C:_cuda_getMemoryFraction",
    "torch.autograd.function:BackwardCFunction.apply_boxed",
    "torch.distributed:ProcessGroup.split_group",
    "torch.distributed.pipelining.stage:PipelineStage.",
)

_lacking: list[str] = []  # that were asked for


def is_torchs(name: str) -> bool:
    return name.startswith(("torch.", "torch:", "triton.", "triton:"))


def exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return False
    return True


def _feature_of(name: str) -> str:
    return next((feature for feature, beginnings in _FEATURES.items() if name.startswith(beginnings)), MEASURING)


def _refusal(names: list[str], feature: str) -> DeviceError:
    listed = ", ".join(name.replace(":", ".") for name in names[:3])
    cure = "Use torch 2.8 to 2.16" if feature == COMPILING else "Use torch 2.5 to 2.16"
    version = sys.modules["torch"].__version__
    return DeviceError(f"torch {version} lacks {listed}, which alloclab needs for {feature}. {cure}")


def require(feature: str) -> None:
    """For a CUDA build that is imported. Modules that are not imported yet are left out, since some are slow."""
    unread = [name for name in READ if name.partition(":")[0] in sys.modules and not exists(name)]
    if missing := [name for name in dict.fromkeys(unread + _lacking) if _feature_of(name) == feature]:
        raise _refusal(missing, feature)


def find(name: str) -> str | None:
    """What this release calls it. None if it can do without, at least until the job uses its feature."""
    found = next(filter(exists, (name, _EARLIER.get(name, name))), None)
    if found or name.startswith(IN_SOME_RELEASES):
        return found
    if _feature_of(name) == MEASURING:
        raise _refusal([name], MEASURING)
    _lacking.append(name)
    return None


def current(name: str) -> Any:
    """What the name stands for now. None if this release can do without it."""
    return (found := find(name)) and pkgutil.resolve_name(found)
