"""Tells when a job has become a server that waits: it listens on a port, and nothing more happens."""

from __future__ import annotations

import contextlib
import shlex
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from ..rehearsal.layer import Layer

_LOOK_EVERY_S = 1
_QUIET_S = 8
_PATIENT_S = 120  # for a client of the job's that sleeps, or for one from outside where that is served
_BUSY_SHARE = 0.1  # of one core. An idle server wakes for its timers
_WRITTEN_A_SECOND = 100_000  # bytes that count as a second of work, since a slow download takes no CPU


class Server(NamedTuple):
    port: int
    was_asked: bool  # by a client inside the job


def asking_command(server: list[str], port: int) -> str:
    curl = f"curl -s --noproxy 127.0.0.1 http://127.0.0.1:{port}"
    wait = f"until {curl} -o /dev/null; do kill -0 $! || exit; sleep 1; done"
    return shlex.join(["bash", "-c", f"{shlex.join(server)} & {wait}; {curl}/PATH -d DATA; wait"])


class _Look(NamedTuple):
    at_s: float
    work_s: dict[int, float]  # so far, by process
    ports: list[int]
    sleeps: set[tuple[int, int]]  # a process whose main thread sleeps, and how often that has woken before


def _look() -> _Look:
    work_s, sleeps, connections = {}, set(), []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):
            work_s[process.pid] = sum(process.cpu_times()[:4])
            connections += process.net_connections("tcp")
            if "nanosleep" in Path(f"/proc/{process.pid}/wchan").read_text():
                sleeps.add((process.pid, process.num_ctx_switches().voluntary))
            work_s[process.pid] += process.io_counters().write_chars / _WRITTEN_A_SECOND
    ports = sorted({each.laddr.port for each in connections if each.status == psutil.CONN_LISTEN})
    return _Look(time.monotonic(), work_s, ports, sleeps)


class IdleServer:
    def __init__(self, layer: Layer, *, serves_outside: bool) -> None:
        self._layer, self._quiet_s = layer, _PATIENT_S if serves_outside else _QUIET_S
        self._latest = self._quiet_since = _Look(time.monotonic(), {}, [], set())
        self.found: Server | None = None

    def has_waited(self) -> bool:
        """Cheap enough to call often."""
        before = self._latest
        if time.monotonic() < before.at_s + _LOOK_EVERY_S:
            return False
        now = self._latest = _look()
        work_s = sum(seconds - before.work_s.get(pid, 0) for pid, seconds in now.work_s.items())
        if not (now.ports and before.ports) or work_s > _BUSY_SHARE * (now.at_s - before.at_s):
            self._quiet_since = now
        is_in_one_sleep = now.sleeps & self._quiet_since.sleeps
        if now.at_s < self._quiet_since.at_s + (_PATIENT_S if is_in_one_sleep else self._quiet_s):
            return False
        was_asked = any((self._layer.root / "marks" / f"served-{port}").exists() for port in now.ports)
        self.found = Server(now.ports[0], was_asked)
        return True
