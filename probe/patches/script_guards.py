"""Answers the calls by which a script would disturb the trial, or that a pluggable allocator lacks."""

from __future__ import annotations

import contextlib
import io
import pickle
import subprocess
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ...allocators import Allocator
from ...devices.nccl import is_nccl2
from ...devices.torch_names import current, patch
from ..hooks import Hooks
from ..measurement import Measurement
from ..recording.gpu import Recorder

_MODULES = ("torch.cuda", "torch.cuda.memory")  # each has its own name for the public calls
_NEW_GROUP = "torch.distributed.distributed_c10d:_new_process_group_helper"


def _snapshot_of(measurement: Measurement) -> Any:
    """alloclab's own Python makes it, from the events so far."""
    assert measurement.allocator
    measurement.recorder.so_far().write(recording := io.BytesIO())
    command = [measurement.settings.own_python, "-E", "-P", "-m", "alloclab.trials.analysis.as_snapshot"]
    command += [measurement.allocator.name, str(measurement.allocator.room.cap_bytes)]
    return pickle.loads(subprocess.check_output(command, input=recording.getvalue()))


def answer_snapshot_calls(measurement: Measurement, allocator: Allocator) -> None:
    """A script's own memory history would take events from our trace, and raises under a pluggable allocator.
    So its snapshots are made from our trace. They may come before CUDA has started."""

    def answered(original: Callable[..., Any], answer: Callable[[], Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            torch.cuda.init()
            if isinstance(measurement.recorder, Recorder):
                return answer()
            return original(*args, **kwargs)

        call.__wrapped__ = original  # type: ignore[attr-defined]
        return call

    history, snapshot = "torch.cuda.memory:_record_memory_history", "torch.cuda.memory:_snapshot"
    patch(history, answered(current(history), lambda: None))
    patch(snapshot, answered(current(snapshot), lambda: _snapshot_of(measurement)))
    if not allocator.torch_keeps_books:
        for module in _MODULES:
            patch(f"{module}:memory_snapshot", lambda *_, **__: current(snapshot)()["segments"])


def answer_pool_calls(hooks: Hooks) -> None:
    """PyTorch's MemPool needs its own allocator. Under ours, tensors of a private pool come from the one pool."""
    name = hooks.settings.allocator

    class SharedPool:
        id = (0, 0)

        def __init__(self, allocator: object = None, *_: object, **__: object) -> None:
            if allocator is not None:
                hooks.refuse("pool_with_allocator", allocator=name)
            if hooks.settings.measured:
                hooks.found("pool_shared", allocator=name)

        def use_count(self) -> int:
            return 1

        def snapshot(self, *_: object, **__: object) -> NoReturn:
            hooks.refuse("pool_snapshot", allocator=name)

    for module in _MODULES:
        patch(f"{module}:MemPool", SharedPool)
        patch(f"{module}:use_mem_pool", lambda *_, **__: contextlib.nullcontext())


def refuse_graphs(hooks: Hooks) -> None:
    """Our allocators raise an error for one, which the job might catch and then do without."""
    patch(
        "torch.cuda:CUDAGraph.capture_begin",
        lambda *_, **__: hooks.refuse("graphs_need_pools", allocator=hooks.settings.allocator),
    )


def refuse_nccl2(hooks: Hooks) -> None:
    """For our allocators. It takes a snapshot of PyTorch's as it starts, and aborts the process under any other."""
    new_group = current(_NEW_GROUP)

    def check_then_create(size: int, rank: int, members: list[int], backend: str, *args: Any, **kwargs: Any) -> Any:
        if is_nccl2(str(backend)):
            hooks.refuse("nccl2_needs_snapshots", allocator=hooks.settings.allocator)
        return new_group(size, rank, members, backend, *args, **kwargs)

    patch(_NEW_GROUP, check_then_create)
