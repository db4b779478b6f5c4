"""CUDA graphs: what a replay does to the virtual GPU's values, and their refusal under our allocators."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from ...devices.torch_names import current, patch
from ...trials.records.spec import TrialSpec
from ..values import value_store
from .kernels import kernels

_BEGIN, _END, _REPLAY = (f"torch.cuda:CUDAGraph.{name}" for name in ("capture_begin", "capture_end", "replay"))


def refuse_graphs(spec: TrialSpec, refuse: Callable[[str], NoReturn]) -> None:
    """A graph replays fixed addresses, which only a private pool keeps from other tensors."""
    if spec.device.kind == "cpu" or spec.allocator.create().torch_keeps_books:
        return
    reason = (
        "CUDA graphs (torch.cuda.graph, make_graphed_callables, and torch.compile's reduce-overhead and max-autotune) "
        f"cannot work under allocator={spec.allocator.name}, which has no private pools: use caching or expandable"
    )
    patch(_BEGIN, lambda *_, **__: refuse(reason))


def follow_graphs() -> None:
    begin, end, replay = current(_BEGIN), current(_END), current(_REPLAY)
    written: weakref.WeakKeyDictionary[Any, value_store.Writes] = weakref.WeakKeyDictionary()

    def begin_noting(graph: Any, *args: Any, **kwargs: Any) -> None:
        kernels.require_shapes_only("CUDA graphs")
        begin(graph, *args, **kwargs)
        written[graph] = value_store.Writes()
        written[graph].start()

    def end_noting(graph: Any, *args: Any, **kwargs: Any) -> None:
        if graph in written:
            written[graph].stop()
        end(graph, *args, **kwargs)

    def replay_and_forget(graph: Any) -> None:
        replay(graph)
        written[graph].forget()

    patch(_BEGIN, begin_noting)
    patch(_END, end_noting)
    patch(_REPLAY, replay_and_forget)
