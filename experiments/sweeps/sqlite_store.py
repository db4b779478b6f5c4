"""Keeps an SQLite store of MLflow's usable after a kill, and after its project was moved."""

from __future__ import annotations

import importlib.metadata
import os
import shutil
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import unquote

from ...devices.whole_file import whole_file
from ...trials.records.files import cache_folder

_FILLED_BY_MIGRATIONS = {"alembic_version", "workspaces"}


def sqlite_uri(path: Path) -> str:
    from sqlalchemy import URL

    return URL.create("sqlite", database=str(path)).render_as_string()


def sqlite_path(uri: str) -> Path | None:
    """The file that holds the store, if the URI names one."""
    if not uri.startswith("sqlite:///"):
        return None
    from sqlalchemy import make_url

    name = make_url(uri).database
    return None if not name or name.startswith((":memory:", "file:")) else Path(name).absolute()


def ensure_migrated(path: Path) -> None:
    """Puts a whole store in place of one that is absent or has nothing in it. The caller holds the store's lock.

    MLflow migrates a new store in place, over seconds, and cannot go on from where a kill stopped that.
    """
    with closing(sqlite3.connect(path, timeout=20)) as database:
        if _is_blank(database):
            with tempfile.TemporaryDirectory() as folder, closing(sqlite3.connect(_blank(Path(folder)))) as blank:
                blank.backup(database)  # in one transaction


def _is_blank(database: sqlite3.Connection) -> bool:
    """Whether it holds no more than migrations put there. A store that was ever opened has an experiment."""
    tables = {name for (name,) in database.execute("select name from sqlite_master where type = 'table'")}
    if tables and not tables & {"experiments", "alembic_version"}:
        return False  # another program's
    names = (name.replace('"', '""') for name in tables - _FILLED_BY_MIGRATIONS)
    return not any(database.execute(f'select 1 from "{name}" limit 1').fetchall() for name in names)


def _blank(spare_folder: Path) -> Path:
    """A migrated store with nothing in it: the cached one, or else a new one in `spare_folder`."""
    from mlflow.db import commands

    cached = cache_folder() / "stores" / f"mlflow-{importlib.metadata.version('mlflow')}.db"
    if os.access(cached, os.R_OK) and _is_whole(cached):
        return cached
    new = spare_folder / "mlflow.db"
    commands.main(["upgrade", sqlite_uri(new)], standalone_mode=False)  # `mlflow db upgrade`
    with suppress(OSError):  # a read-only home costs only time
        cached.parent.mkdir(parents=True, exist_ok=True)
        with whole_file(cached) as partial:
            shutil.copyfile(new, partial)
    return new


def _is_whole(path: Path) -> bool:
    try:
        with closing(sqlite3.connect(path)) as database:
            intact = database.execute("pragma quick_check").fetchall() == [("ok",)]
            return intact and database.execute("select 1 from alembic_version").fetchone() is not None
    except sqlite3.DatabaseError:
        return False


def follow_move(path: Path, experiment: str) -> None:
    """Points the store at the `mlruns/` beside it, if its project was moved or copied.

    MLflow keeps absolute paths, and has no call that changes one, so these are the only rows that we write ourselves.
    A path changes if its folder is here now. For `experiment`, which is about to be written to, it also changes if
    the old folder is gone, so that it is not made again.
    """
    here = path.parent / "mlruns"
    with closing(sqlite3.connect(path, timeout=20)) as database, database:
        experiments = database.execute("select experiment_id, name, artifact_location from experiments").fetchall()
        for number, name, location in experiments:
            in_use = name == experiment
            if moved := _moved(location, here, str(number), in_use):
                database.execute(
                    "update experiments set artifact_location = ? where experiment_id = ?", (moved, number)
                )
            runs = database.execute("select run_uuid, artifact_uri from runs where experiment_id = ?", (number,))
            for run, artifacts in runs.fetchall():
                if moved := _moved(artifacts, here, f"{number}/{run}/artifacts", in_use):
                    database.execute("update runs set artifact_uri = ? where run_uuid = ?", (moved, run))


def _moved(location: str | None, here: Path, tail: str, in_use: bool) -> str | None:
    """The new value of a location that is `tail` under another `mlruns/`, or None to leave it."""
    location = location or ""
    old = unquote(location.removeprefix("file://")) if location.startswith("file://") else location
    new = here / tail
    if not (old.startswith("/") and old.endswith(f"/mlruns/{tail}")) or old == str(new):
        return None
    if new.exists() or (in_use and not os.path.exists(old)):
        return new.as_uri()
    return None
