"""Finds and ends the processes that one has started."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections import defaultdict

STOP_SIGNAL = signal.SIGRTMIN + 7  # asks a process to report what it has and end; training scripts use the usual ones
_KILL_S = 10  # a process that waits on a dead disk outlasts any signal


def _parent_of(pid: int) -> int | None:
    """None if it has ended."""
    with contextlib.suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as file:
        state, parent = file.read().rpartition(b")")[2].split()[:2]
        return None if state == b"Z" else int(parent)


def is_running(pid: int) -> bool:
    return _parent_of(pid) is not None


def descendants(pid: int) -> list[int]:
    """Those that are still running."""
    children = defaultdict(list)
    for name in filter(str.isdigit, os.listdir("/proc")):
        children[_parent_of(int(name))].append(int(name))
    found = list(children[pid])
    for each in found:
        found += children[each]
    return found


def kill_descendants(pid: int) -> None:
    """Unlike a signal to the group, this reaches children that started sessions of their own."""
    deadline = time.monotonic() + _KILL_S
    while (running := descendants(pid)) and time.monotonic() < deadline:
        for each in running:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(each, signal.SIGKILL)
        time.sleep(0.005)
