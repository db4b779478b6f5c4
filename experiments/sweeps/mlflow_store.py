"""Which MLflow store is in use, how to open it, and links into its UI."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from ...trials.imports import without_collection
from .sqlite_store import ensure_migrated, follow_move, sqlite_path, sqlite_uri


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or sqlite_uri(Path("mlflow.db").absolute())


def without_password(text: str) -> str:
    return re.sub(r"://[^/@\s]*@", "://", text)


def is_served(uri: str) -> bool:
    return uri.startswith(("http://", "https://"))


def runs_link(address: str, experiment_id: str, run_id: str | None = None) -> str:
    table = f"{address}/#/experiments/{experiment_id}/runs"
    return f"{table}{f'/{run_id}' if run_id else ''}?workflowType=machine_learning"  # or it opens a GenAI page


def quiet_environment() -> None:
    os.environ.update(
        MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true", MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT="true"
    )
    # MLflow's defaults spend minutes on a store that is down.
    for name, value in (("HTTP_REQUEST_MAX_RETRIES", "2"), ("HTTP_REQUEST_BACKOFF_FACTOR", "1")):
        os.environ.setdefault(f"MLFLOW_{name}", value)
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")


def complaint(error: Exception) -> str:
    """What a store's error says, on one line."""
    return without_password((str(error).strip() or type(error).__name__).splitlines()[0])[:300]


def is_sweep_id(value: Any) -> bool:
    return isinstance(value, str) and re.fullmatch(r"[0-9a-f]{32}", value) is not None


@contextmanager
def _made_ready(uri: str, experiment: str) -> Iterator[None]:
    """Creates or mends a store that is a file, and keeps other processes from doing the same meanwhile."""
    if (path := sqlite_path(uri)) is None:
        yield
        return
    with FileLock(f"{path}.lock"):
        ensure_migrated(path)
        if path.parent.samefile(Path.cwd()):  # else its artifacts are not beside it
            follow_move(path, experiment)
        yield


def open_store(uri: str, experiment: str) -> tuple[Any, str]:
    """A client, and the experiment's id."""
    quiet_environment()
    with without_collection():
        from mlflow import MlflowClient
        from mlflow.exceptions import MlflowException
        from mlflow.store.db import utils as database

    database.MAX_RETRY_COUNT = 1
    for name in ("mlflow", "alembic", "urllib3"):
        logging.getLogger(name).setLevel(logging.CRITICAL)  # their errors are raised too, and said once
    with _made_ready(uri, experiment):
        client = MlflowClient(uri)
        if (found := client.get_experiment_by_name(experiment)) is None:
            try:
                kind = {"mlflow.experimentKind": "custom_model_development"}
                return client, client.create_experiment(experiment, tags=kind)
            except MlflowException:
                if (found := client.get_experiment_by_name(experiment)) is None:  # else another machine was first
                    raise
    if found.lifecycle_stage != "active":
        raise RuntimeError(f"the experiment {experiment!r} was deleted: restore it, or set mlflow.experiment")
    return client, found.experiment_id


def runs_of(client: Any, experiment_id: str, sweep_id: str) -> list[Any]:
    """A sweep's parent and children."""
    if not is_sweep_id(sweep_id):
        raise ValueError(f"{sweep_id!r} is not a sweep's id")
    runs, token = [], None
    while True:
        page = client.search_runs([experiment_id], f"tags.sweep_id = '{sweep_id}'", page_token=token)
        runs += page
        if not (token := page.token):
            return runs
