"""Notices tensors that only Python's cycle collector frees.

It runs after so many allocations of Python objects, and a trial makes other objects than the job alone would. So on a
card, such tensors may pile up for longer.
"""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ...devices.patching import Original, wrap
from ..values.source_lines import Site, caller, users_line


class CycleWatch:
    def __init__(self, live_bytes: Callable[[], int]) -> None:
        self.freed_bytes: Counter[Site] = Counter()  # the line that was running -> the most that one collection freed
        self._live_bytes = live_bytes
        self._before_bytes = 0
        self._asked_for = False

    def watch(self, until: ExitStack) -> None:
        @wrap("gc:collect", until=until)
        def collect_on_request(collect: Original, generation: int = 2) -> int:
            self._asked_for = True
            try:
                return collect(generation)
            finally:
                self._asked_for = False

        gc.callbacks.append(self._on_collection)
        until.callback(gc.callbacks.remove, self._on_collection)

    def _on_collection(self, phase: str, details: dict[str, Any]) -> None:
        if phase == "start":
            # The count tells a request from a job that took `collect` out of the module before we replaced it.
            automatic = not self._asked_for and gc.get_count()[0] >= gc.get_threshold()[0]
            self._before_bytes = self._live_bytes() if automatic else 0
        elif self._before_bytes and details["collected"]:
            freed_bytes = self._before_bytes - self._live_bytes()
            if freed_bytes > 0:
                site = users_line() or caller()
                self.freed_bytes[site] = max(self.freed_bytes[site], freed_bytes)
