"""Answers the calls by which a script would disturb the trial, or that a pluggable allocator lacks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ...devices.torch_names import current, patch
from ...traces.formats.export import to_snapshot
from ...traces.record import Recorder
from ...trials.worker.session import Session

_MODULES = ("torch.cuda", "torch.cuda.memory")  # each has its own name for the public calls


def answer_snapshot_calls(session: Session) -> None:
    """A script's own memory history would take events from our trace, and raises under a pluggable allocator.
    So its snapshots are made from our trace. They may come before CUDA has started."""

    def answered(original: Callable[..., Any], answer: Callable[[Recorder], Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            torch.cuda.init()
            if isinstance(session.recorder, Recorder):
                return answer(session.recorder)
            return original(*args, **kwargs)

        call.__wrapped__ = original  # type: ignore[attr-defined]
        return call

    history, snapshot = "torch.cuda.memory:_record_memory_history", "torch.cuda.memory:_snapshot"
    patch(history, answered(current(history), lambda _: None))
    patch(snapshot, answered(current(snapshot), lambda recorder: to_snapshot(recorder.so_far())))
    if not session.spec.allocator.create().torch_keeps_books:
        for module in _MODULES:
            patch(f"{module}:memory_snapshot", lambda *_, **__: current(snapshot)()["segments"])


def answer_pool_calls(session: Session, refuse: Callable[[str], NoReturn]) -> None:
    """PyTorch's MemPool needs its own allocator. Under ours, tensors of a private pool come from the one pool."""
    name = session.spec.allocator.name
    if session.spec.allocator.create().torch_keeps_books:
        return

    class SharedPool:
        id = (0, 0)

        def __init__(self, allocator: object = None, *_: object, **__: object) -> None:
            if allocator is not None:
                refuse(f"a MemPool with an allocator of its own cannot work under allocator={name}: use caching")
            note = f"the script's MemPool is not kept apart: {name} serves it from its one pool"
            if session.spec.measured and note not in session.result["notes"]:
                session.result["notes"].append(note)

        def use_count(self) -> int:
            return 1

        def snapshot(self, *_: object, **__: object) -> NoReturn:
            refuse(f"MemPool.snapshot() cannot work under allocator={name}: use caching")

    for module in _MODULES:
        patch(f"{module}:MemPool", SharedPool)
        patch(f"{module}:use_mem_pool", lambda *_, **__: contextlib.nullcontext())
