"""Outcomes, interruption, resumption and MLflow."""

import json
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from command_line import alloclab, environment, query, results_in, start, wait_for
from in_process import alloclab_here
from sizes import FOUR_LAYERS

from alloclab.devices.units import MIB

MISBEHAVE = """
import ctypes, os, signal, subprocess, sys, time
if sys.argv[1] == "crash": ctypes.string_at(0)
if sys.argv[1] == "kill": os.kill(os.getpid(), signal.SIGKILL)
if sys.argv[1] == "raise": raise KeyError("[bold]mine")
if sys.argv[1] == "hang":
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    with open("pids.partial", "w") as file: file.write(f"{os.getpid()} {child.pid}")
    os.rename("pids.partial", "pids")
    time.sleep(600)
"""
# Each trial notes that it ran; the third waits while a file says so.
GATED = """
import os, sys, time
with open("ran", "a") as file: file.write(sys.argv[1])
while sys.argv[1] == "c" and os.path.exists("hold"): time.sleep(0.1)
"""
ACTIVE = "from runs where lifecycle_stage = 'active'"


def script(folder, source):
    (folder / "job").mkdir(exist_ok=True)
    (folder / "job/job.py").write_text(source)
    # These scripts signal through files while they run.
    return "-m workload=script workload.path=job/job.py workload.files=direct allocator=arena"


def is_gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_a_sweep_goes_on_past_a_crash_a_kill_and_an_error(tmp_path):
    done = alloclab_here(
        tmp_path, script(tmp_path, MISBEHAVE), "workload.args='crash','kill','raise','fine'", "jobs=2", expect=1
    )
    assert [result["status"] for result in done.results] == ["failed", "failed", "failed", "ok"]
    for result, reason in zip(done.results, ("SIGSEGV", "SIGKILL", "KeyError: '[bold]mine'"), strict=False):
        assert reason in result["reason"]
        assert reason in done.out
    assert sorted(query(tmp_path, "select status from runs")) == [("FAILED",)] * 3 + [("FINISHED",)] * 2


def test_a_timeout_is_a_recorded_outcome(tmp_path, small_log):
    (result,) = alloclab_here(tmp_path, f"workload=snapshot workload.path={small_log} timeout_s=0.05", expect=1).results
    assert (result["status"], "peak_live_bytes" in result) == ("timeout", False)
    assert query(tmp_path, "select status from runs") == [("KILLED",)]


def forked_trial(sweep, number, folder):
    """The process of a sweep's trial, once it has reached its prefill."""
    progress = f"multirun/*/*/{number}/progress.jsonl"
    wait_for(lambda: any("prefill" in path.read_text() for path in folder.glob(progress)))
    (template,) = psutil.Process(sweep.pid).children()
    (trial,) = template.children()
    return trial


@pytest.mark.slow
def test_forked_trials_are_killed_and_interrupted_like_any_other(tmp_path):
    sweep = start(tmp_path, f"-m {FOUR_LAYERS} chunk=4,5,4096,6 jobs=1 allocator=arena")
    (first := forked_trial(sweep, 0, tmp_path)).kill()
    (second := forked_trial(sweep, 1, tmp_path)).parent().kill()
    last = forked_trial(sweep, 3, tmp_path)
    pids = [first.pid, second.pid, last.pid, last.ppid()]
    sweep.send_signal(signal.SIGINT)
    sweep.communicate(timeout=120)
    reasons = [result.get("reason", "ok").partition(",")[0] for result in results_in(tmp_path)]
    assert reasons == ["the trial process was killed (SIGKILL)"] * 2 + ["ok", "interrupted"]
    assert len(set(pids)) == 4
    wait_for(lambda: all(map(is_gone, pids)), 10)


@pytest.mark.slow
def test_a_forked_trial_gives_the_result_of_a_spawned_one(trials):
    job = f"{FOUR_LAYERS} tokens=4096 chunk=1000 allocator.max_split_size_mb=64"
    assert trials(f"{job} timeout_s=0.05")[0]["status"] == "timeout"
    _, forked = trials(f"-m {job} allocator=expandable,caching jobs=1")
    subprocess.run([sys.executable, "-m", "alloclab.experiments.trial", forked["folder"]], check=True)
    spawned = json.loads((forked["folder"] / "result.json").read_text())
    assert {key for key in spawned if spawned[key] != forked[key]} <= {"wall_s", "peak_host_bytes", "host_bytes"}


@pytest.mark.slow
def test_ctrl_c_leaves_no_process_and_no_running_run(tmp_path):
    sweep = start(tmp_path, script(tmp_path, MISBEHAVE), "workload.args='hang','fine'")
    wait_for((tmp_path / "pids").exists)
    sweep.send_signal(signal.SIGINT)
    assert "Traceback" not in sweep.communicate(timeout=120)[0]
    assert sweep.returncode == 130
    wait_for(lambda: all(is_gone(int(pid)) for pid in (tmp_path / "pids").read_text().split()), 10)
    assert query(tmp_path, "select status from runs") == [("KILLED",)] * 2


def test_a_killed_sweep_resumes_and_records_each_trial_once(tmp_path):
    command = script(tmp_path, GATED), "workload.args='a','b','c','d'"
    (tmp_path / "hold").touch()
    sweep = start(tmp_path, *command)
    wait_for(lambda: (tmp_path / "ran").exists() and (tmp_path / "ran").read_text() == "abc")
    children = psutil.Process(sweep.pid).children()
    sweep.kill()
    sweep.communicate()
    wait_for(lambda: all(is_gone(child.pid) for child in children), 10)
    (tmp_path / "hold").unlink()
    assert "2 of 4 trials had finished" in alloclab_here(tmp_path, *command).out
    assert (tmp_path / "ran").read_text() == "abccd"
    runs = query(tmp_path, f"select name, status {ACTIVE} order by name")
    names = [
        "sweep over workload.args",
        *(f"\u2605 [fits?] workload.args={x}" for x in "abcd"),
    ]  # each is a job of its own
    assert runs == [(name, "FINISHED") for name in names]
    assert query(tmp_path, "select count(*) from runs where status = 'RUNNING'") == [(0,)]


@pytest.mark.slow
def test_results_that_missed_the_store_are_uploaded_but_never_reused_for_other_input(tmp_path, small_log):
    job, down = f"-m workload=snapshot workload.path={small_log} allocator=rmm,arena", f"http://127.0.0.1:{free_port()}"
    first = alloclab_here(tmp_path, job, MLFLOW_TRACKING_URI=down, MLFLOW_HTTP_REQUEST_MAX_RETRIES="0")
    assert "2 of 2 results were not logged. They stay on disk" in first.err
    text = small_log.read_text()
    small_log.write_text(text.replace(str(50 << 20), str(90 << 20)))
    assert alloclab_here(tmp_path, job).results[0]["peak_live_bytes"] == 150 * MIB
    small_log.write_text(text)
    assert "2 of 2 trials had finished" in alloclab_here(tmp_path, job).out
    assert query(tmp_path, "select status, count(*) from runs group by status") == [("FINISHED", 6)]


@pytest.mark.slow
def test_four_sweeps_at_once_on_a_fresh_store(tmp_path, small_log):
    sweeps = [start(tmp_path, f"-m workload=snapshot workload.path={small_log} allocator=rmm,arena") for _ in range(4)]
    outputs = [sweep.communicate(timeout=400)[0] for sweep in sweeps]
    assert [sweep.returncode for sweep in sweeps] == [0] * 4, outputs
    assert query(tmp_path, "select status, count(*) from runs group by status") == [("FINISHED", 12)]


def test_what_a_run_logs(tmp_path):
    done = alloclab_here(tmp_path, f"{FOUR_LAYERS} allocator=rmm chunk=128 tokens=4096")
    ((run_id,),), (result,) = query(tmp_path, "select run_uuid from runs"), done.results
    assert f"/runs/{run_id}" in done.out
    assert "rtx3090 (virtual GPU)" in done.out
    metrics, params, tags = (
        dict(query(tmp_path, f"select key, value from {t}")) for t in ("latest_metrics", "params", "tags")
    )
    assert (params["allocator"], params["chunk"], params["chunk_size"]) == ("rmm", "128", "128")
    assert (metrics["chunk_size"], metrics["fits"], metrics["peak_live_bytes"]) == (128, 1, result["peak_live_bytes"])
    whole_s = result["est_prefill_s"] + 15 * result["est_decode_s_per_token"]
    assert (metrics["est_time_s"], "time_s" in metrics) == (float(f"{whole_s:.4g}"), False)
    assert (tags["allocator_source"], tags["version.torch"]) == ("model", result["versions"]["torch"])
    assert len(query(tmp_path, "select distinct step from metrics where key = 'memory/live_bytes'")) > 50
    artifacts = {path.name: path for path in tmp_path.glob(f"mlruns/*/{run_id}/artifacts/*")}
    assert {"config.yaml", "trace.zip", "memory.png"} <= artifacts.keys()
    assert json.loads(artifacts["result.json"].read_text()) | {"folder": result["folder"]} == result


@pytest.fixture
def server(tmp_path):
    port, folder = free_port(), tmp_path / "server"
    folder.mkdir()
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    env = environment(folder, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false", MLFLOW_DISABLE_TELEMETRY="true")
    process = subprocess.Popen(
        [*command, "--backend-store-uri=sqlite:///mlflow.db"], cwd=folder, env=env, start_new_session=True
    )

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_for(listening)
        yield f"http://127.0.0.1:{port}", folder
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.mark.slow
def test_submitit_logs_to_one_server_under_one_parent(tmp_path, small_log, server):
    uri, store = server
    line = f"-m workload=snapshot workload.path={small_log} allocator=rmm,arena,planned hydra/launcher=submitit_local"
    done = alloclab(tmp_path, line, "hydra.launcher.timeout_min=5", MLFLOW_TRACKING_URI=uri)
    assert [result["allocator"] for result in results_in(tmp_path)] == ["rmm", "arena", "planned"]
    assert len(list(tmp_path.glob("multirun/*/*/.submitit/*/*_result.pkl"))) == 3
    assert query(store, "select status, count(*) from runs group by status") == [("FINISHED", 4)]
    ((parent, children),) = query(
        store, "select value, count(*) from tags where key = 'mlflow.parentRunId' group by value"
    )
    assert children == 3
    assert f"{uri}/#/experiments/1/runs?" in done.out
    assert f"viewStateShareKey={parent}" in done.out
