"""Lets a process of the job report before SIGTERM ends it. To the job, the signal still has its default action."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable
from typing import Any

from ..devices.patching import patch

_SOON_S = 0.05


def report_before_sigterm(report: Callable[[], bool], is_measuring: Callable[[], bool]) -> None:
    """Call it from the main thread. `report` returns False if it cannot just now."""
    set_handler, get_handler = signal.signal, signal.getsignal

    def report_then_die(number: int, _frame: object) -> None:
        if report():
            set_handler(number, signal.SIG_DFL)
            signal.raise_signal(number)
        else:
            threading.Timer(_SOON_S, os.kill, (os.getpid(), number)).start()

    def as_the_job_sees(handler: Any) -> Any:
        return signal.SIG_DFL if handler is report_then_die else handler

    def set_own_handler(signalnum: int, handler: Any) -> Any:
        """A server's own handler goes back to the default action, and sends the signal again."""
        is_default = signalnum == signal.SIGTERM and handler == signal.SIG_DFL
        return as_the_job_sees(set_handler(signalnum, report_then_die if is_default else handler))

    def reset_in_child() -> None:
        """Python's handlers cannot end a worker that is busy in native code."""
        if not is_measuring() and get_handler(signal.SIGTERM) is report_then_die:
            set_handler(signal.SIGTERM, signal.SIG_DFL)

    patch("signal:signal", set_own_handler)
    patch("signal:getsignal", lambda signalnum: as_the_job_sees(get_handler(signalnum)))
    os.register_at_fork(after_in_child=reset_in_child)
    if get_handler(signal.SIGTERM) == signal.SIG_DFL:
        set_handler(signal.SIGTERM, report_then_die)
