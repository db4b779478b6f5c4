"""A script's threads, children and ending: each is followed, or the verdict says that it was not."""

import json
import os
import signal
import subprocess
import sys
from textwrap import dedent

import psutil
import pytest
from command_line import environment, start, wait_for

from alloclab.devices.units import GIB, MIB
from alloclab.experiments.reports.terminal_oom import diagnosis_rows
from alloclab.traces.format import Trace
from alloclab.trials.conclusion import Conclusion
from alloclab.trials.trial_process import TrialProcess

TAKE = "import torch\ndef take(mib): return torch.empty(mib << 20, dtype=torch.uint8, device='cuda')\n"


def test_a_thread_is_waited_for_and_its_oom_is_the_verdict(job):
    result = job(
        TAKE + "import threading, time\nthreading.Thread(target=lambda: (time.sleep(0.3), take(50_000))).start()"
    )
    assert (result["status"], result["oom"]["requested_bytes"]) == ("oom", 50_000 * MIB)


def test_a_child_with_a_scrubbed_environment_gets_the_virtual_card(job):
    child = TAKE + "print(torch.cuda.get_device_name())\ntake(50_000)"
    result = job(f"import subprocess, sys\nsubprocess.run([sys.executable, '-c', {child!r}], env={{}})")
    assert (result["status"], result["oom"]["verdict"]) == ("oom", "capacity")
    assert "virtual rtx3090" in (result["folder"] / "trial.log").read_text()


def test_a_child_that_cannot_be_followed_finds_no_card_and_the_job_is_doubted(job):
    child = "import ctypes; print('cuInit', ctypes.CDLL('libcuda.so.1').cuInit(0))"
    result = job(f"import subprocess, sys\nsubprocess.run([sys.executable, '-I', '-c', {child!r}])")
    assert "cuInit 100" in (result["folder"] / "trial.log").read_text()
    assert [doubt[:20] for doubt in result["doubts"]] == ["a child that cannot ", "the job never used t"]
    assert "fits" not in Conclusion.of(result).headline


def test_forked_workers_are_measured_and_doubted_if_they_cannot_share_the_card(job):
    program = """
        import multiprocessing
        both = multiprocessing.Barrier(2)
        workers = [multiprocessing.Process(target=lambda n=n: (take(n), both.wait())) for n in (13_000, 14_000)]
        [each.start() for each in workers], [each.join() for each in workers]
    """
    result = job(TAKE + dedent(program), "allocator=arena")
    assert (result["status"], result["peak_live_bytes"]) == ("ok", 14_000 * MIB)
    assert "together may need 27." in result["doubts"][0]


def test_only_the_jobs_own_end_decides_its_status(job):
    result = job("import os\nif os.fork() == 0:\n    raise SystemExit\nos.wait()\nos.abort()")
    assert result["status"] == "failed"
    assert "SIGABRT" in result["reason"]
    assert job("raise ValueError('no such data')")["reason"].endswith("ValueError: no such data")


def test_a_caught_oom_is_a_doubt_and_observers_and_pools_work_under_our_allocators(job):
    program = """
        torch.cuda.init()
        torch._C._cuda_attach_out_of_memory_observer(lambda device, size, *_: print("observed", size >> 20))
        with torch.cuda.use_mem_pool(torch.cuda.MemPool()):
            kept = take(10)
        try:
            take(50_000)
        except torch.OutOfMemoryError:
            take(20)
    """
    result = job(TAKE + dedent(program), "allocator=rmm")
    assert (result["status"], result["peak_live_bytes"]) == ("ok", 30 * MIB)
    assert "48.83 GiB at" in result["doubts"][0] and "job.py" in result["doubts"][0]
    assert "observed 50000" in (result["folder"] / "trial.log").read_text()


def test_sharing_a_tensor_is_refused_by_name_even_if_the_job_goes_on(job):
    program = "import contextlib\nwith contextlib.suppress(RuntimeError):\n    take(1).untyped_storage()._share_cuda_()"
    result = job(TAKE + program, "allocator=remap")
    assert result["status"] == "unsupported" and "CUDA IPC" in result["reason"]


def test_a_fraction_that_comes_after_the_first_tensor_is_the_cap(job):
    program = "kept = take(100)\ntorch.cuda.set_per_process_memory_fraction(0.1)\ntake(3000)"
    for result in job.sweep(TAKE + program, "device=rtx3090 allocator=remap,arena rerun_uncapped=false"):
        assert (result["status"], result["oom"]["verdict"]) == ("oom", "budget")


OWN_SETTINGS = f"""
import os
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
{TAKE}
torch.cuda.set_per_process_memory_fraction(0.5)
take(7000)
kept = take(30)
take(7000)
"""


def test_a_script_keeps_its_own_settings_and_the_whole_card(job):
    result = job(OWN_SETTINGS, "min_budget=true")
    assert (result["status"], result["allocator"], "doubts" in result) == ("ok", "expandable", False)
    assert result["budget_bytes"] == result["device_bytes"] == pytest.approx(2 * result["cap_bytes"])
    assert result["need"] < 1.01  # the search used the script's allocator too


def test_keys_override_a_scripts_settings_with_a_note(job):
    result = job(OWN_SETTINGS, "allocator=caching budget=10GiB rerun_uncapped=false")
    assert (result["status"], result["oom"]["verdict"]) == ("oom", "fragmentation")
    overridden = [note for note in result["notes"] if "overrides" in note]
    assert "expandable_segments:True" in overridden[0] and "fraction of 0.5" in overridden[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("block", "owner"),
    [("torch.cuda.stream(torch.cuda.Stream())", "another stream"), ("torch.cuda.use_mem_pool(pool)", "a private pool")],
)
def test_a_free_block_that_is_closed_to_the_request_says_whose_it_is(job, block, owner):
    program = f"pool = torch.cuda.MemPool()\nwith {block}:\n    take(15_000)\n    kept = take(40)\ntake(9500)"
    result = job(TAKE + program, "rerun_uncapped=false")
    assert result["oom"]["largest_free_owner"] == owner


def test_a_timeout_keeps_the_peak_and_the_trace(tmp_path, job):
    process = TrialProcess(
        job.spec(TAKE + "kept = take(300)\nprint('waiting')\n__import__('time').sleep(600)"), tmp_path / "t"
    )
    wait_for(lambda: process.poll() or "waiting" in (tmp_path / "t/trial.log").read_text())
    process.progress.deadline = 0  # so that the test does not depend on the machine's speed
    result = process.wait()
    assert (result["status"], result["peak_live_bytes"]) == ("timeout", 300 * MIB)
    assert Trace.load(tmp_path / "t/trace.zip").peak_live_bytes == 300 * MIB


def test_no_process_outlives_a_parent_that_is_killed_and_none_sees_our_variables(tmp_path):
    (tmp_path / "job.py").write_text(
        "import json, os, subprocess, time\n"
        "daemon = subprocess.Popen(['sleep', '600'], start_new_session=True)\n"
        "print(json.dumps([os.getpid(), daemon.pid, list(os.environ)]))\ntime.sleep(600)\n"
    )
    with start(tmp_path, "workload=script workload.path=job.py hydra.run.dir=run", MLFLOW_RUN_ID="1") as parent:
        log = tmp_path / "run/trial.log"
        *pids, variables = json.loads(
            wait_for(lambda: log.exists() and log.read_text().endswith("\n") and log.read_text())
        )
        os.kill(parent.pid, signal.SIGKILL)
    assert [name for name in variables if "MLFLOW" in name or "HYDRA" in name] == ["MLFLOW_DISABLE_TELEMETRY"]
    wait_for(lambda: not any(map(is_running, pids)), 20)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


RESUMES = f"""{TAKE}
import os
if not os.path.exists("last.pt"):
    first, second = take(3000), take(int(open("size.txt").read()))
    torch.save(torch.ones(3), "last.pt")
"""


def test_a_sweep_shares_one_rerun_and_no_run_resumes_from_another(tmp_path, job):
    (tmp_path / "size.txt").write_text("30000")
    small, smaller = job.sweep(RESUMES, "allocator=arena budget=2GiB,1GiB")
    assert small["oom"]["uncapped"] == smaller["oom"]["uncapped"]
    assert small["oom"]["uncapped"]["peak_live_bytes"] == 33_000 * MIB
    reruns = [(each["folder"] / "uncapped/result.json").read_text() for each in (small, smaller)]
    assert reruns[0] == reruns[1]  # down to the time that it took
    assert "no higher cap can help" in dict(diagnosis_rows(small["oom"]))["verdict"]


@pytest.mark.slow
def test_a_cached_plan_is_made_again_when_the_scripts_input_changes(tmp_path, job):
    for size in (100, 200):
        (tmp_path / "size.txt").write_text(str(size))
        result = job(RESUMES, "allocator=planned")
        assert (result["plan_source"], result["plan_hit_rate"]) == ("dry run", 1)
    assert result["peak_live_bytes"] == 3200 * MIB
    assert job(RESUMES, "allocator=planned")["plan_source"] == "cache"


@pytest.mark.slow
def test_a_stored_spec_runs_every_stage_without_hydra_or_mlflow(tmp_path, job):
    spec = job.spec(TAKE + "take(2048)", "allocator=arena budget=1GiB min_budget=true")
    (folder := tmp_path / "stored").mkdir()
    (folder / "spec.json").write_text(json.dumps(spec.to_json()))
    command = [sys.executable, "-X", "importtime", "-m", "alloclab.experiments.trial", "stored"]
    done = subprocess.run(command, cwd=tmp_path, env=environment(tmp_path), capture_output=True, text=True, check=True)
    assert "hydra" not in done.stderr and "mlflow" not in done.stderr
    assert json.loads((folder / "result.json").read_text())["min_budget_bytes"] == 2 * GIB
