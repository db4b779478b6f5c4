"""Dispatch modes belong to a thread, so a job's own threads would otherwise run without values."""

from __future__ import annotations

import threading
from contextlib import AbstractContextManager, ExitStack

from ..values.operators import active_modes
from .replacing import replaced


def following_threads() -> AbstractContextManager[None]:
    """Threads that start inside run under the modes that this thread has now."""
    modes = active_modes()
    bootstrap = vars(threading.Thread)["_bootstrap_inner"]  # unlike `run`, no subclass overrides it

    def under_modes(thread: threading.Thread) -> None:
        with ExitStack() as stack:
            for mode in modes:
                stack.enter_context(mode.on_this_thread())
            bootstrap(thread)

    return replaced(threading.Thread, "_bootstrap_inner", under_modes)
