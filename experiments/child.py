"""How our child processes start, and what makes them end with their parent."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys

PARENT_VARIABLE = "ALLOCLAB_PARENT_PID"
_SET_PARENT_DEATH_SIGNAL = 1


def module_command(name: str) -> list[str]:
    return [sys.executable, "-P", "-u", "-m", f"{__package__}.{name}"]


def die_with_parent() -> None:
    """Even a parent that is killed outright leaves no child behind."""
    if parent := os.environ.pop(PARENT_VARIABLE, None):
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        if os.getppid() != int(parent):
            sys.exit(1)


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)
