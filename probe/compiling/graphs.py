"""CUDA graphs: what a replay does to the virtual GPU's values."""

from __future__ import annotations

import weakref
from typing import Any

from ...devices.torch_names import current, patch
from ..values import value_store
from .kernels import kernels

_BEGIN, _END, _REPLAY = (f"torch.cuda:CUDAGraph.{name}" for name in ("capture_begin", "capture_end", "replay"))


def follow_graphs() -> None:
    begin, end, replay = current(_BEGIN), current(_END), current(_REPLAY)
    written: weakref.WeakKeyDictionary[Any, value_store.Writes] = weakref.WeakKeyDictionary()

    def begin_noting(graph: Any, *args: Any, **kwargs: Any) -> None:
        kernels.require_shapes_only("graphs_compute_nothing")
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
