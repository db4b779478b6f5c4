"""A script's result is reused only while all that it read is unchanged."""

import py_compile
import subprocess
import sys
import time
from pathlib import Path

import pytest
from in_process import alloclab_here
from rehearsing import Job, fill, python, shell

from alloclab.experiments.sweeps.resume import Ledger
from alloclab.trials.rehearsal.inputs import changed_input

PROGRAM = """
    import glob, os, helper
    open("config.json").read(), open("link").read(), os.path.exists("override.yaml"), open("out.log", "w")
    [open(name).read() for name in glob.glob("data/*")]
"""


def relink(work):
    (work / "link").unlink()
    (work / "link").symlink_to("data/a.txt")


@pytest.mark.parametrize("guarded", [True, False])
@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda work: fill(work, {"config.json": "40"}), "config.json"),
        (lambda work: fill(work, {"helper.py": "#"}), "helper.py"),
        (lambda work: fill(work, {"override.yaml": ""}), "override.yaml"),
        (lambda work: fill(work, {"data/b.txt": ""}), "data/*"),
        (lambda work: fill(work, {"read-by-a-child": "2"}), "read-by-a-child"),
        (relink, "link"),
        (lambda work: fill(work, {"notes.md": "", "mlflow.db": "", "out.log": "other"}), None),
    ],
)
def test_a_change_is_found_and_named(tmp_path, change, named, guarded):
    files = {"config.json": "2", "helper.py": "", "data/a.txt": "a", "first": "1st", "read-by-a-child": ""}
    work = fill(tmp_path / "work", files)
    (work / "link").symlink_to("first")
    time.sleep(0.02)
    job = Job(work, files=guarded, network=guarded)
    job.run(python(PROGRAM)), job.run(shell("cat read-by-a-child")), job.finish()
    assert changed_input(job.stage / ".inputs") is None
    change(work)
    assert changed_input(job.stage / ".inputs") == (named and f"{work}/{named}")


@pytest.mark.parametrize("compiled_before", [True, False])
def test_a_module_is_an_input_and_its_bytecode_is_not(tmp_path, compiled_before):
    work = fill(tmp_path / "work", {"helper.py": ""})
    if compiled_before:
        py_compile.compile(work / "helper.py")
    time.sleep(0.02)
    job = Job(work)
    job.run(python("import helper")), job.finish()
    py_compile.compile(work / "helper.py")
    assert changed_input(job.stage / ".inputs") is None
    fill(work, {"helper.py": "#"})
    assert changed_input(job.stage / ".inputs") == f"{work}/helper.py"


def test_what_lies_beside_the_checkout_cannot_be_imported():
    path = subprocess.check_output([sys.executable, "-I", "-c", "import sys; print(*sys.path, sep='\\n')"], text=True)
    assert str(Path(__file__).resolve().parents[3]) not in path.splitlines()


@pytest.mark.parametrize("variable", ["BATCH", "MODEL_ID", "DETERMINISTIC", "MODEL_KEY", "SLURM_ARRAY_TASK_ID"])
def test_a_variable_is_an_input_and_a_new_terminal_is_not(tmp_path, monkeypatch, variable):
    Job(fill(tmp_path / "work", {})).finish()
    for name in ("SSH_TTY", "TERM_SESSION_ID", "OLDPWD"):
        monkeypatch.setenv(name, "other")
    assert changed_input(tmp_path / "stage/.inputs") is None
    monkeypatch.setenv(variable, "64")
    assert changed_input(tmp_path / "stage/.inputs") == f"${variable}"


def test_a_file_that_changed_while_the_job_ran_is_never_trusted(tmp_path):
    job = Job(fill(tmp_path / "work", {"config.json": "2"}))
    job.run(shell("cat config.json; sleep 0.02"))
    fill(job.work, {"config.json": "40"})
    job.finish()
    assert changed_input(job.stage / ".inputs").endswith("config.json")


def test_a_sweep_resumes_only_the_trials_whose_files_are_unchanged(tmp_path, monkeypatch):
    program = "import sys, torch\ntorch.empty(int(open(sys.argv[1] + '.json').read()), 1 << 28, device=0)"
    fill(tmp_path, {"job.py": program, "a.json": "2", "b.json": "3"})
    monkeypatch.setattr(Ledger, "forget", lambda _: None)  # as after an interruption
    line = "-m device=rtx3090 rerun_uncapped=false value=a,b -- python job.py {}"
    first = alloclab_here(tmp_path, line)
    fill(tmp_path, {"a.json": "40"})
    again = alloclab_here(tmp_path, line)
    assert [result["status"] for result in first.results + again.results] == ["ok", "ok", "oom", "ok"]
    assert "a.json has changed since value=a ran" in again.err
    assert again.results[1]["wall_s"] == first.results[1]["wall_s"]
