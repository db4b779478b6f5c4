"""Records what PyTorch's CPU allocator hands out, through the profiler. There are no source lines, and what would be
host memory on a GPU is counted too."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ..capture import Recording
from .log import MarkedLog

_native: Any = torch._C
_profiler, _autograd = _native._profiler, _native._autograd


def _allocations(events: list[Any]) -> Iterator[Any]:
    for event in events:
        if event.tag == _profiler._EventType.Allocation:
            yield event
        yield from _allocations(event.children)


class CpuRecorder(MarkedLog):
    def __init__(self) -> None:
        super().__init__()
        self._begin()

    def _begin(self) -> None:
        config = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True).config()
        activities = {_profiler.ProfilerActivity.CPU}
        _autograd._prepare_profiler(config, activities)
        _autograd._enable_profiler(config, activities, {_profiler.RecordScope.USER_SCOPE})  # no operator events

    def _end(self) -> None:
        events = _allocations(_autograd._disable_profiler().experimental_event_tree())
        for event in sorted(events, key=lambda each: each.start_time_ns):
            address, size = event.extra_fields.ptr, event.extra_fields.alloc_size
            if size > 0 and event.extra_fields.total_allocated:  # a mapped file is reported too, with no total
                self._log.alloc(address, size, 0)
            elif size < 0 and address in self._log.live:
                self._log.free(address, -size, 0)

    def _drain(self) -> None:
        self._end()
        self._begin()

    def finish(self, _card: int = 0) -> Recording:
        self._end()
        return self._recording()
