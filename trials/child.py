"""How our child processes start, and what makes them end with their parent."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import time

import psutil

PARENT_VARIABLE = "ALLOCLAB_PARENT_PID"
STOP_SIGNAL = signal.SIGRTMIN + 7  # asks a process to report what it has and end; training scripts use the usual ones
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
_KILL_S = 10  # a process that waits on a dead disk outlasts any signal


def module_command(name: str) -> list[str]:
    return [sys.executable, "-P", "-u", "-m", f"{__package__}.{name}"]


def signal_on_parents_death(number: int) -> None:
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, number)


def die_with_parent() -> None:
    """Even a parent that is killed outright leaves no child behind."""
    if parent := os.environ.pop(PARENT_VARIABLE, None):
        signal_on_parents_death(signal.SIGKILL)
        if os.getppid() != int(parent):
            sys.exit(1)


def adopt_orphans() -> None:
    """Keeps every process that is started from here among this one's descendants, daemons too."""
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)


def descendants(pid: int) -> list[psutil.Process]:
    """Those that are still running."""
    running = []
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE:
                    running.append(process)
    return running


def kill_descendants(pid: int) -> None:
    """Unlike a signal to the group, this reaches children that started sessions of their own."""
    deadline = time.monotonic() + _KILL_S
    while (running := descendants(pid)) and time.monotonic() < deadline:
        for process in running:
            with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                process.kill()
        time.sleep(0.005)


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
