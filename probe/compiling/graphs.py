"""CUDA graphs: what a replay does to the virtual GPU's values."""

from __future__ import annotations

import weakref
from typing import Any

from ...devices.patching import Original, wrap
from ..values import value_store
from .kernels import kernels


def follow_graphs() -> None:
    written: weakref.WeakKeyDictionary[Any, value_store.Writes] = weakref.WeakKeyDictionary()

    @wrap("torch.cuda:CUDAGraph.capture_begin")
    def begin_noting(begin: Original, graph: Any, *args: Any, **kwargs: Any) -> None:
        kernels.require_shapes_only("graphs_compute_nothing")
        begin(graph, *args, **kwargs)
        written[graph] = value_store.Writes()
        written[graph].start()

    @wrap("torch.cuda:CUDAGraph.capture_end")
    def end_noting(end: Original, graph: Any, *args: Any, **kwargs: Any) -> None:
        if graph in written:
            written[graph].stop()
        end(graph, *args, **kwargs)

    @wrap("torch.cuda:CUDAGraph.replay")
    def replay_and_forget(replay: Original, graph: Any) -> None:
        replay(graph)
        written[graph].forget()
