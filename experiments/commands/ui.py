"""`alloclab ui`: MLflow's UI on loopback, and the links to the newest run."""

from __future__ import annotations

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence

from ...trials.child import kill_group
from ...trials.errors import BadInput
from ..reports.terminal import say
from ..sweeps import mlflow_store as store
from ..sweeps.local import deferred_signals
from ..sweeps.mlflow_address import HOST, USUAL_PORTS, free_port, server_arguments, server_variables, ui_address
from ..sweeps.mlflow_view import links_of, newest_run


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="alloclab ui", description="Browse the runs in MLflow, on loopback.")
    parser.add_argument("--port", type=int, help=f"default {USUAL_PORTS[0]}, or the next that is free")
    parser.add_argument("--experiment", default="alloclab", help="the one to link to")
    options, uri = parser.parse_args(arguments), store.tracking_uri()
    port = None if store.is_served(uri) else _free_port(options.port)
    try:
        client, experiment_id = store.open_store(uri, options.experiment)
        newest = newest_run(client, experiment_id)
    except Exception as error:  # each kind of store has its own
        say(f"cannot open the MLflow store {store.without_password(uri)}: {store.complaint(error)}", stderr=True)
        return 1
    address = ui_address(uri) if port is None else f"http://{HOST}:{port}"
    links = store.runs_link(address, experiment_id)
    if newest:
        what = "sweep" if "sweep_id" in newest.data.tags else "run"
        links = "\n".join([*links_of(address, newest), f"That is the latest {what}. All runs: {links}"])
    if port is None:
        say("The store has its own UI: ", links)
        return 0
    return _serve(uri, port, links)


def _free_port(asked: int | None) -> int:
    if asked is not None and not 0 < asked < 65536:
        raise BadInput(f"--port {asked} is not allowed: it must be from 1 to 65535")
    if not (port := free_port([asked] if asked else USUAL_PORTS)):
        raise BadInput(f"port {asked or USUAL_PORTS[0]} is in use: choose another with --port")
    return port


def _serve(uri: str, port: int, links: str) -> int:
    command = [sys.executable, "-m", "mlflow", *server_arguments(port)]
    environment = os.environ | server_variables(uri)
    with deferred_signals() as stop, tempfile.TemporaryFile() as log:
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            announced = False
            while not stop and server.poll() is None:
                if not announced and (announced := _is_listening(port)):
                    say(links, ("\nCtrl-C stops the server.", "dim"))
                time.sleep(0.1)
        finally:
            kill_group(server.pid)
            server.wait()
        if not stop:
            log.seek(0)
            say("MLflow's server stopped:\n", log.read()[-2000:].decode(errors="replace"), stderr=True)
    return 0 if stop else 1


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
