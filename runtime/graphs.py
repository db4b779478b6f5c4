"""Work on the card that is captured once, as CUDA graphs with the host's own work between them, and then replayed."""

from __future__ import annotations

import gc
from collections.abc import Callable

import torch
from torch import Tensor

Step = Callable[[], object]
OnHost = Callable[[Step], None]


class Graphs:
    """`work` gives its argument each step that cannot be captured, such as one that copies from the host. That step
    runs at every replay, between two graphs. It must leave its results in tensors that exist already."""

    def __init__(self, device: torch.device, work: Callable[[OnHost], Tensor]) -> None:
        work(lambda _: None)  # kernels are compiled and loaded at their first launch, which a capture forbids
        torch.cuda.empty_cache()  # which PyTorch cannot do during a capture, if the card is full
        self._steps: list[Step] = []
        self._pool = torch.cuda.graph_pool_handle()
        self.count = 0
        collects = gc.isenabled()
        gc.disable()  # another engine's end waits for the card, which would spoil the capture
        try:
            with torch.cuda.stream(torch.cuda.Stream(device)):
                self._begin()
                try:
                    self._output = work(self._on_host)
                finally:
                    self._graph.capture_end()
        finally:
            if collects:
                gc.enable()

    def _begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        with torch.inference_mode(False):  # PyTorch makes tensors here that every later capture changes
            self._graph.capture_begin(self._pool, capture_error_mode="thread_local")
        self._steps.append(self._graph.replay)
        self.count += 1

    def _on_host(self, step: Step) -> None:
        self._graph.capture_end()
        self._steps.append(step)
        self._begin()

    def replay(self) -> Tensor:
        """What `work` returned. The next replay writes over it."""
        for step in self._steps:
            step()
        return self._output
