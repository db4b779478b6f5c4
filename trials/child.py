"""How our child processes start, and what makes them end with their parent."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys

PARENT_VARIABLE = "ALLOCLAB_PARENT_PID"
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36


def module_command(name: str) -> list[str]:
    return [sys.executable, "-P", "-u", "-m", f"{__package__}.{name}"]


def die_with_parent() -> None:
    """Even a parent that is killed outright leaves no child behind."""
    if parent := os.environ.pop(PARENT_VARIABLE, None):
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        if os.getppid() != int(parent):
            sys.exit(1)


def adopt_orphans() -> None:
    """Keeps every process that is started from here among this one's descendants, daemons too."""
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def describe_exit(code: int) -> str:
    """How a process ended, as words that follow its name."""
    if code >= 0:
        return f"exited with code {code}"
    if code == -signal.SIGKILL:
        return "was killed (SIGKILL), perhaps by the kernel for lack of host RAM"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    return f"was ended by {name} ({signal.strsignal(-code)})"
