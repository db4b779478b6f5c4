"""Answers the calls by which a script would disturb the trial, or that a pluggable allocator lacks."""

from __future__ import annotations

import contextlib
import io
import pickle
import subprocess
from typing import Any, NoReturn

import torch

from ...allocators import Allocator
from ...devices.nccl import is_nccl2
from ...devices.patching import Original, patch, wrap
from ..hooks import Hooks
from ..measurement import Measurement
from ..recording.gpu import Recorder

_MODULES = ("torch.cuda", "torch.cuda.memory")  # each has its own name for the public calls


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

    def is_recording() -> bool:
        torch.cuda.init()
        return isinstance(measurement.recorder, Recorder)

    @wrap("torch.cuda.memory:_record_memory_history")
    def keep_no_history(record: Original, *args: Any, **kwargs: Any) -> Any:
        return None if is_recording() else record(*args, **kwargs)

    @wrap("torch.cuda.memory:_snapshot")
    def answer(snapshot: Original, *args: Any, **kwargs: Any) -> Any:
        return _snapshot_of(measurement) if is_recording() else snapshot(*args, **kwargs)

    if not allocator.torch_keeps_books:
        for module in _MODULES:
            patch(f"{module}:memory_snapshot", lambda *_, **__: torch.cuda.memory._snapshot()["segments"])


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

    @wrap("torch.distributed.distributed_c10d:_new_process_group_helper")
    def check_then_create(new_group: Original, *args: Any, **kwargs: Any) -> Any:
        _size, _rank, _members, backend, *_ = args
        if is_nccl2(str(backend)):
            hooks.refuse("nccl2_needs_snapshots", allocator=hooks.settings.allocator)
        return new_group(*args, **kwargs)
