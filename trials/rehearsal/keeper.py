"""Ends what a rehearsal leaves on the machine, even if its worker or alloclab itself is killed."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from .layer import Layer, remove_tree

_KILL_S = 10  # a process that waits on a dead disk outlasts any signal
_IPC_RMID = 0


class Keeper:
    """A shell that waits for this process to die, and then clears up after it."""

    def __init__(self, folder: Path) -> None:
        # Nothing on its command line names Python or alloclab, so a pkill that is meant for us spares it.
        variables = {"KEEPER_PROGRAM": sys.executable, "KEEPER_MODULE": __name__, "KEEPER_FOLDER": str(folder)}
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", 'read _; exec "$KEEPER_PROGRAM" -P -m "$KEEPER_MODULE" "$KEEPER_FOLDER"'],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | variables,
            start_new_session=True,
        )

    def dismiss(self) -> None:
        with self._shell:
            self._shell.kill()


def kill_processes_of(layer: Layer) -> None:
    """For orphans, which no longer descend from the worker. It looks twice, since one may be between two programs."""
    deadline, empty_looks = time.monotonic() + _KILL_S, 0
    while empty_looks < 2 and time.monotonic() < deadline:
        found = [int(name) for name in os.listdir("/proc") if name.isdigit() and _runs_in(layer, name)]
        for pid in found:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        empty_looks = 0 if found else empty_looks + 1
        time.sleep(0.02)


def _runs_in(layer: Layer, pid: str) -> bool:
    """A static program has only the variable, and one that sets its own title only the mapping."""
    signs = {"environ": f"ALLOCLAB_REHEARSAL={layer.root}\0", "maps": f" {layer.root}/direct"}
    try:
        return any(os.fsencode(sign) in Path("/proc", pid, file).read_bytes() for file, sign in signs.items())
    except OSError:
        return False


def discard(layer: Layer) -> None:
    """With the shared memory and queues that the job made, which outlive its processes."""
    libc = ctypes.CDLL(None)
    for kind, name in layer.marks():
        if kind == "shm":
            libc.shmctl(int(name), _IPC_RMID, None)
        elif kind == "msg":
            libc.msgctl(int(name), _IPC_RMID, None)
        elif kind == "sem":
            libc.semctl(int(name), 0, _IPC_RMID)
        elif kind == "mq":
            ctypes.CDLL("librt.so.1").mq_unlink(os.fsencode(f"/{name}"))
        elif kind == "dev_shm":
            with contextlib.suppress(OSError):
                os.unlink(f"/dev/shm/{name}")
    remove_tree(layer.root)


if __name__ == "__main__":
    abandoned = Layer(Path(sys.argv[1]))
    kill_processes_of(abandoned)
    discard(abandoned)
