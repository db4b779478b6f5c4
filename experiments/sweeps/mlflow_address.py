"""Where a store's UI is, so that a printed link leads to this store and to no other server."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Iterable

import psutil

from . import mlflow_app
from .mlflow_store import is_served, without_password
from .sqlite_store import sqlite_path

HOST = "127.0.0.1"
USUAL_PORTS = range(5000, 5020)
_SERVES = "ALLOCLAB_SERVES"


def server_arguments(port: int) -> list[str]:
    """Left alone, MLflow starts 16 processes that take over 3 GiB."""
    return ["server", "--app-name", mlflow_app.NAME, "--host", HOST, "--workers", "1", "--port", str(port)]


def server_variables(uri: str) -> dict[str, str]:
    """Ours has an absolute path, since two folders can each have a store of the same name."""
    store = str(path.resolve()) if (path := sqlite_path(uri)) else uri
    return {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_BACKEND_STORE_URI": uri, _SERVES: store}


def served_port(uri: str) -> int | None:
    """That of an `alloclab ui` which serves this store now."""
    *ours, _ = server_arguments(0)
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            *arguments, port = process.cmdline() or [""]
            if arguments[-len(ours) :] == ours and process.environ().get(_SERVES) == server_variables(uri)[_SERVES]:
                return int(port)
    return None


def free_port(ports: Iterable[int]) -> int | None:
    for port in ports:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((HOST, port))
            return port
    return None


def ui_address(uri: str) -> str:
    """Where the store is served, or else where `alloclab ui` would serve it."""
    if is_served(uri):
        return without_password(uri).rstrip("/")
    return f"http://{HOST}:{served_port(uri) or free_port(USUAL_PORTS) or USUAL_PORTS[0]}"
