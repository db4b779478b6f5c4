"""Dispatch modes belong to a thread, so a job's own threads would otherwise run without values."""

from __future__ import annotations

import threading
from contextlib import ExitStack

from ...devices.patching import Original, wrap
from ..values.operators import active_modes, on_this_thread


def follow_threads(until: ExitStack) -> None:
    """Threads that start from now on run under the modes that this thread has now."""
    modes = active_modes()

    @wrap("threading:Thread._bootstrap_inner", until=until)  # unlike `run`, no subclass overrides it
    def under_modes(bootstrap: Original, thread: threading.Thread) -> None:
        with on_this_thread(modes):
            bootstrap(thread)
