"""MLflow's store after a kill, a race and a move."""

import os
import shutil
import signal
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest
from command_line import query

from alloclab.experiments.config.trials import Trial, TrialSet
from alloclab.experiments.sweeps import mlflow_runs as tracking
from alloclab.experiments.sweeps import mlflow_store as store
from alloclab.experiments.sweeps import sqlite_store as local_store

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """Holds a migrated store."""
    folder = tmp_path_factory.mktemp("cache")
    store.quiet_environment()
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(folder)):
        local_store.ensure_migrated(folder / "first.db")
    return folder


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, cache):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    (folder := tmp_path / "my project").mkdir()
    monkeypatch.chdir(folder)
    return folder


def log_a_run():
    client, experiment = store.open_store(store.tracking_uri(), "alloclab")
    run = client.create_run(experiment).info.run_id
    client.log_text(run, "kept", "note.txt")
    return client, run


def forked(work):
    """A process with MLflow already imported."""
    if pid := os.fork():
        return pid
    try:
        work()
        os._exit(0)
    finally:
        os._exit(1)


def die_at_statement(count):
    """Of those that SQLAlchemy runs."""
    from sqlalchemy import Engine, event

    left = iter(range(count, -1, -1))
    event.listen(Engine, "after_cursor_execute", lambda *_: next(left) or os.kill(os.getpid(), signal.SIGKILL))


def test_kills_during_a_first_run_cost_nothing(project, tmp_path, cache):
    def first_run(statement, cache_home):
        os.environ["XDG_CACHE_HOME"] = str(cache_home)
        die_at_statement(statement)
        log_a_run()

    for statement, cache_home in ((60, tmp_path / "no cache yet"), (2, cache), (8, cache)):
        assert os.waitpid(forked(lambda: first_run(statement, cache_home)), 0)[1] == signal.SIGKILL  # noqa: B023
    log_a_run()
    assert query(project, "select count(*) from runs") == [(1,)]
    assert {path.name for path in project.iterdir()} <= {"mlflow.db", "mlflow.db.lock", "mlruns"}


@pytest.mark.parametrize("statement", [3, 200])
def test_a_store_that_mlflow_left_half_migrated_is_mended(project, statement):
    from mlflow import MlflowClient

    def migrate_in_place():
        die_at_statement(statement)
        MlflowClient(store.tracking_uri())

    assert os.waitpid(forked(migrate_in_place), 0)[1] == signal.SIGKILL
    log_a_run()
    assert query(project, "select count(*) from runs") == [(1,)]


def test_first_runs_at_once_share_one_store(project):
    assert [os.waitpid(pid, 0)[1] for pid in [forked(log_a_run) for _ in range(3)]] == [0, 0, 0]
    assert query(project, "select count(*), count(distinct experiment_id) from runs") == [(3, 1)]


@pytest.mark.parametrize(
    "script",
    ["create table experiments (x); create table runs (x); insert into runs values (1)", "create table mine (x)"],
)
def test_a_database_with_anything_in_it_is_never_replaced(project, script):
    with closing(sqlite3.connect(path := project / "mlflow.db")) as database:
        database.executescript(script)
    before = path.read_bytes()
    local_store.ensure_migrated(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_damaged_cache_is_made_again(project, tmp_path, monkeypatch, cache, kept):
    monkeypatch.setenv("XDG_CACHE_HOME", str(shutil.copytree(cache, tmp_path / "cache")))
    (cached,) = tmp_path.glob("cache/alloclab/stores/*")
    whole = cached.read_bytes()
    cached.write_bytes(whole[: int(kept * len(whole))])
    log_a_run()
    assert query(project, "pragma integrity_check") == [("ok",)]
    assert cached.stat().st_size == len(whole)


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_artifacts_follow_a_project_that_was_moved_or_copied(project, tmp_path, monkeypatch, relocate):
    os.waitpid(forked(log_a_run), 0)  # a process remembers where each of its runs keeps artifacts
    ((first,),) = query(project, "select run_uuid from runs")
    before = set(project.rglob("*")) if relocate is shutil.copytree else set()
    monkeypatch.chdir(new := Path(relocate(project, tmp_path / "new 100%25 #place")))
    client, second = log_a_run()
    client.log_text(first, "more", "more.txt")
    assert {each.path for each in client.list_artifacts(first)} == {"note.txt", "more.txt"}
    assert {path.parent.parent.name for path in new.glob("mlruns/1/*/artifacts/note.txt")} == {first, second}
    assert set(project.rglob("*")) == before


def test_artifacts_that_are_elsewhere_on_purpose_stay_there(project, tmp_path):
    client, _ = log_a_run()
    (elsewhere := tmp_path / "disk/mlruns/2").mkdir(parents=True)
    client.create_experiment("theirs", str(elsewhere))
    assert store.open_store(store.tracking_uri(), "theirs")[1] == "2"
    assert query(project, "select artifact_location from experiments where name = 'theirs'") == [(str(elsewhere),)]


def logged(project, result, params=()):
    trial = Trial("one", None, project, {}, {"chunk": 1, **dict(params)}, ["prompt=a, ${b}"])
    tracker = tracking.Tracker(TrialSet([trial], [], None, "alloclab", None), "", "")
    tracker.trial_ended(trial, result)
    tracker.close("FINISHED")
    assert tracker.error is None
    return (dict(query(project, f"select key, value from {table}")) for table in ("latest_metrics", "tags"))


def test_a_run_carries_its_doubts_and_is_logged_despite_damaged_files(project):
    sample = f'{{"phase": "a", "share": 0, "time_s": {time.time()}, "live_bytes": 5}}'
    (project / "progress.jsonl").write_text(f'[]\n{{"live_bytes": "x"}}\n\0\0\n{sample}\n{{"pha')
    (project / "trace.zip").write_bytes(b"PK")
    metrics, tags = logged(project, {"status": "ok", "doubts": ["One.", "Two."]})
    assert (metrics["doubts"], metrics["inexact"], metrics["memory/live_bytes"]) == (2, 0, 5)
    assert (tags["doubts"], tags["outcome"]) == ("One.\nTwo.", "fits, with doubts")
    assert tags["command"].endswith(" 'prompt=a, ${b}'")


def test_a_timeout_logs_its_peak_as_so_far(project):
    metrics, _ = logged(project, {"status": "timeout", "reason": "late", "peak_live_bytes": 7})
    assert metrics == {"peak_live_so_far_bytes": 7, "doubts": 0, "inexact": 0}


def test_a_script_is_logged_without_our_runtimes_settings_and_its_oom_ends_its_chart(project):
    (project / "progress.jsonl").write_text(f'{{"phase": "a", "share": 0, "time_s": {time.time()}, "live_bytes": 0}}\n')
    params = {"workload.kind": "script", "model.name": "Llama", "tokens": 65536, "batch": 1, "value": 8}
    oom = {"verdict": "capacity", "live_bytes": 6, "reserved_bytes": 8}
    metrics, _ = logged(project, {"status": "oom", "oom": oom, "peak_live_bytes": 7}, params)
    assert dict(query(project, "select key, value from params")) == {"workload.kind": "script", "value": "8"}
    assert [metrics[f"memory/{key}_bytes"] for key in ("live", "peak_live", "reserved")] == [6, 7, 8]
    assert not metrics.keys() & {"tokens", "batch"}
