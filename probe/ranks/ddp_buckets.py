"""Frees DDP's first buckets at the same moment in every run.

DDP makes new buckets before its second step. The old ones live until NCCL's watchdog has seen their last reduction end,
and it looks ten times a second. A step on a card gives it that time. A step here may not, which would add a copy of the
gradients to the peak of some runs and not of others.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch._compile import _disable_dynamo

from ...devices.patching import Original, wrap

_MOST_WAITS = 8  # a model with unused parameters never makes new buckets


def _has_a_watchdog(group: Any) -> bool:
    """From torch 2.15, the backend that is named nccl is another class."""
    return group.name() == "nccl" and type(group._get_backend(torch.device("cuda"))).__name__ == "ProcessGroupNCCL"


def free_old_buckets_in_time() -> None:
    waits = itertools.count()

    @_disable_dynamo  # which cannot look into a process group
    def wait(group: Any) -> None:
        if _has_a_watchdog(group) and next(waits) < _MOST_WAITS:
            torch.cuda.synchronize()
            group._wait_for_pending_works()

    @wrap("torch.nn.parallel.distributed:DistributedDataParallel._pre_forward")
    def wait_for_the_watchdog(pre_forward: Original, ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
        may_rebuild = torch.is_grad_enabled() and ddp.require_forward_param_sync and not ddp._has_rebuilt_buckets
        if may_rebuild and not getattr(ddp, "_use_python_reducer", False):
            wait(ddp.process_group)
        return pre_forward(ddp, *args, **kwargs)
