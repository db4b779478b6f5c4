"""Sweeps under Slurm, whose commands are played by small scripts. A job is a process, and runs as soon as submitted."""

import os
import signal
import sys

import psutil
import pytest
from command_line import alloclab, query, results_in, start, wait_for
from in_process import alloclab_here

# The array's tasks are started, but for the one named in `held`, which stays in the queue.
SBATCH = """
script = pathlib.Path(sys.argv[1])
if "--partition=none" in script.read_text():
    sys.exit("sbatch: error: invalid partition specified: none")
last = re.search(r"--array=0-(\\d+)", script.read_text())
for task in range(int(last[1]) + 1) if last else [None]:
    job = f"7_{task}" if last else "8"
    names = {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": str(task)} if last else {}
    names |= {"SLURM_JOB_ID": job[0], "SLURM_NTASKS": "1", "SLURM_PROCID": "0", "HOSTNAME": "node1"}
    (queue / job).write_text("PENDING")
    if job != os.environ["HELD"]:
        quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
        subprocess.Popen(["bash", "-c", script.read_text()], env=os.environ | names, start_new_session=True, **quiet)
print("Submitted batch job", job[0])
"""
SRUN = """
errors = pathlib.Path(sys.argv[sys.argv.index("--error") + 1].replace("%j", "8").replace("%t", "0"))
if "SLURM_ARRAY_TASK_ID" not in os.environ:
    errors.parent.mkdir(exist_ok=True)  # submitit makes it only once sbatch has returned
    os.dup2(os.open(errors, os.O_WRONLY | os.O_CREAT), 2)
os.execv(sys.executable, sys.argv[sys.argv.index("-u") - 1 :])
"""
COMMANDS = {
    "sbatch": SBATCH,
    "srun": SRUN,
    "squeue": "for job in queue.iterdir(): print(job.name, job.read_text())",
    "scancel": "for job in sys.argv[1:]: (queue / job).write_text('CANCELLED')",
}
JOB = """import os, signal, sys, time, torch
assert "SLURM_PROCID" not in os.environ
signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
kept = torch.empty(1 << 20, device="cuda")
if sys.argv[1] == "2" and os.environ["SLURM_JOB_ID"] == "7" and "SLURM_ARRAY_TASK_ID" in os.environ:
    print("session", os.getpid(), flush=True)
    time.sleep(300)
"""


@pytest.fixture
def slurm(tmp_path_factory):
    """The queue, with a file of each job's state, and the variables that put the commands on the path."""
    queue, commands = tmp_path_factory.mktemp("queue"), tmp_path_factory.mktemp("bin")
    head = f"#!{sys.executable}\nimport os, pathlib, re, subprocess, sys\nqueue = pathlib.Path({str(queue)!r})\n"
    for name, body in COMMANDS.items():
        (commands / name).write_text(head + body)
        (commands / name).chmod(0o755)
    return queue, {"PATH": f"{commands}:{os.environ['PATH']}"}


@pytest.mark.slow
def test_a_cancelled_job_has_no_conclusion_and_only_it_is_run_again(tmp_path, slurm):
    queue, variables = slurm
    (tmp_path / "job.py").write_text(JOB)
    line = "-m device=rtx3090 value=1,2 hydra/launcher=submitit_slurm -- python job.py {}"
    with start(tmp_path, line, HELD="", **variables) as sweep:
        said = wait_for(lambda: "".join(log.read_text() for log in tmp_path.glob("multirun/*/*/1/trial.log")))
        job = psutil.Process(int(said.split()[1]))
        task = next(each for each in job.parents() if "submitit.core._submit" in each.cmdline())
        for process in (task, job):
            process.terminate()
        wait_for(lambda: not task.is_running() or task.status() == psutil.STATUS_ZOMBIE)
        (queue / "7_1").write_text("CANCELLED")
        said = sweep.communicate(timeout=180)[0]
    assert (sweep.returncode, [each["status"] for each in results_in(tmp_path)]) == (1, ["ok", "failed"]), said
    assert "job 7_1 ended as CANCELLED before value=2 had a result" in said
    assert sorted(query(tmp_path, "select status from runs")) == [("FINISHED",), ("FINISHED",), ("KILLED",)]

    again = alloclab(tmp_path, line, HELD="", **variables)
    assert "1 of 2 trials had finished" in again.out and [each["status"] for each in again.results] == ["ok", "ok"]
    assert "warning" not in again.err
    assert sorted(job.name for job in queue.iterdir()) == ["7_0", "7_1", "8"]


@pytest.mark.slow
@pytest.mark.parametrize(("by", "code"), [("scancel", 1), ("ctrl-c", 130)])
def test_a_job_that_never_starts(tmp_path, small_log, slurm, by, code):
    queue, variables = slurm
    line = f"-m workload=snapshot workload.path={small_log} allocator=rmm,arena hydra/launcher=submitit_slurm"
    with start(tmp_path, line, HELD="7_0", PYTHONUNBUFFERED="1", **variables) as sweep:
        assert sweep.stdout.readline().startswith("ok   allocator=arena  live 120 MiB, need 1.")
        if by == "scancel":
            (queue / "7_0").write_text("CANCELLED")
        else:
            sweep.send_signal(signal.SIGINT)
        said = sweep.communicate(timeout=180)[0]
    assert (sweep.returncode, (queue / "7_0").read_text(), (queue / "7_1").read_text()) == (
        code,
        "CANCELLED",
        "PENDING",
    )
    assert ("job 7_0 ended as CANCELLED" in said) == (by == "scancel")


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ("-m hydra.launcher.partition=none", "invalid partition specified"),
        ("-m hydra.launcher.nodes=2", "one task on one node"),
        ("-m +hydra.launcher.colour=red", "colour"),
        ("hydra.launcher.partition=gpu", "add -m"),
    ],
)
def test_a_sweep_that_cannot_be_submitted_is_refused(tmp_path, small_log, slurm, settings, said):
    queue, variables = slurm
    line = f"workload=snapshot workload.path={small_log} allocator=arena hydra/launcher=submitit_slurm {settings}"
    assert said in alloclab_here(tmp_path, line, expect=2, **variables).err
    assert not list(queue.iterdir())


def test_the_launchers_settings_reach_sbatch_and_its_secrets_no_record(tmp_path, small_log, slurm):
    line = f"-v -m workload=snapshot workload.path={small_log} allocator=arena hydra/launcher=submitit_slurm"
    line += " hydra.launcher.partition=gpu hydra.launcher.gpus_per_node=1 hydra.launcher.timeout_min=7"
    done = alloclab_here(tmp_path, line, "hydra.launcher.setup=['export HF_TOKEN=s3cr3t-1']", HELD="", **slurm[1])
    assert [each["status"] for each in done.results] == ["ok"]
    script = next(tmp_path.glob("multirun/*/*/.submitit/8/*.sh")).read_text()
    assert all(each in script for each in ("--partition=gpu", "--gpus-per-node=1", "--time=7", "HF_TOKEN=s3cr3t-1"))
    assert "s3cr3t" not in next(tmp_path.glob("multirun/*/*/sweep.json")).read_text()
    assert "concluded: ok" in next(tmp_path.glob("multirun/*/*/.submitit/8/*.err")).read_text()


@pytest.mark.slow
def test_a_job_that_runs_out_of_time_says_so(tmp_path, slurm):
    (tmp_path / "job.py").write_text(JOB)
    line = "-m device=rtx3090 value=1,2 hydra/launcher=submitit_slurm hydra.launcher.timeout_min=5 -- python job.py {}"
    with start(tmp_path, line, HELD="", **slurm[1]) as sweep:
        said = wait_for(lambda: "".join(log.read_text() for log in tmp_path.glob("multirun/*/*/1/trial.log")))
        parents = psutil.Process(int(said.split()[1])).parents()
        next(each for each in parents if "submitit.core._submit" in each.cmdline()).send_signal(signal.SIGUSR2)
        said = sweep.communicate(timeout=180)[0]
    assert [each.get("reason") for each in results_in(tmp_path)] == [None, "interrupted"]
    assert "raise hydra.launcher.timeout_min" in said
