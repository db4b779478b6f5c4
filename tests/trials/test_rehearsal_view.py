"""While a job runs, it sees its own changes and the real files have none."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
import random_file_calls
from rehearsing import Job, fill, python, shell, tree

from alloclab.devices.libraries import library_path
from alloclab.trials.errors import BadInput
from alloclab.trials.rehearsal import rehearsal
from alloclab.trials.rehearsal.rehearsal import is_protected


@pytest.fixture
def work(tmp_path):
    """A user's folder, which the test's job must leave as it is."""
    folder = fill(tmp_path / "work", {"model.pt": b"\0real", "notes.txt": "one\n", "old/a.txt": "a", "old/in/b": "b"})
    before = tree(folder)
    yield folder
    assert tree(folder) == before


def test_random_calls_answer_as_on_a_real_copy(tmp_path):
    for name in ("work", "copy"):
        for number in range(300 if os.environ.get("ALLOCLAB_FULL_SIZE") else 25):
            random_file_calls.seed(tmp_path / name / str(number))
    before = tree(tmp_path / "work")
    command = [sys.executable, random_file_calls.__file__, "150"]
    expected = subprocess.check_output(command, cwd=tmp_path / "copy", text=True)
    job = Job(tmp_path / "work")
    for seen, real in zip(job.run(command).splitlines(), expected.splitlines(), strict=True):
        assert seen == real
    job.finish()
    assert tree(tmp_path / "work") == before != tree(tmp_path / "copy")


def test_shell_tools_answer_as_on_a_real_copy(work):
    command = shell("""
        cp -a old new; mv old/in moved; echo two >> notes.txt; sed -i s/one/1/ notes.txt; touch model.pt
        chmod -R go-r old; ln -s moved/b link; tar czf all.tgz new moved; rm -rf old new
        mkdir out; tar xzf all.tgz -C out
        printf '#!/bin/sh\\ncat "$(dirname "$0")/../link"' > out/tool; chmod +x out/tool; PATH=$PWD/out:$PATH env tool
        mkfifo pipe; echo piped > pipe & cat pipe; wait
        env -i /bin/sh -c 'rm model.pt; echo scrubbed > model.pt'
        (cd out/new; basename "$(/bin/pwd)"; realpath --relative-to=. ../../link)
        find . -printf '%p %y\\n' | sort; ls -R; cat notes.txt model.pt > /dev/stdout; echo out/*/*
    """)
    expected = subprocess.check_output(command, cwd=shutil.copytree(work, work.parent / "copy"), text=True)
    assert Job(work).run(command) == expected


def test_libraries_work_on_the_jobs_own_files(work):
    Job(work).run(
        python("""
        import ctypes, multiprocessing, os, shutil, signal, sqlite3, subprocess, tempfile, _bisect
        from multiprocessing import shared_memory
        import numpy, safetensors.numpy
        from alloclab.trials.rehearsal.rehearsal import is_protected
        assert is_protected()

        safetensors.numpy.save_file({"w": numpy.ones(3)}, "model.pt")  # renames without libc
        assert safetensors.numpy.load_file("model.pt")["w"].sum() == 3

        with sqlite3.connect("runs.db") as database:
            database.executescript("pragma journal_mode=wal; create table t(x); insert into t values (7)")
        assert sqlite3.connect("runs.db").execute("select x from t").fetchall() == [(7,)]

        with multiprocessing.Manager() as manager:
            assert manager.list([1])[0] == 1
        shared_memory.SharedMemory(create=True, size=8).unlink()
        with tempfile.TemporaryFile(dir=".") as file:
            file.write(b"x")

        open("made.c", "w").write("int answer() { return 42; }")
        subprocess.run(["cc", "-shared", "-o", "made.so", "made.c"], check=True, env={"PATH": os.environ["PATH"]})
        assert ctypes.CDLL("./made.so").answer() == 42
        open("made_module.py", "w").write("value = 5")
        assert __import__("made_module").value == 5

        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        signal.signal(signal.SIGSYS, signal.SIG_DFL)
        actions = [(os.POSIX_SPAWN_OPEN, 1, "notes.txt", os.O_WRONLY | os.O_TRUNC, 0)]
        os.waitpid(os.posix_spawnp("echo", ["echo", "spawned"], {}, file_actions=actions), 0)
        assert open("notes.txt").read() == "spawned\\n"
        os.fchmod(os.open("old/a.txt", os.O_RDONLY), 0o600)
        assert os.stat("old/a.txt").st_mode & 0o777 == 0o600
        os.environ.clear()
        assert os.system("/bin/rm -r old") == 0 and not os.path.exists("old")
    """)
    )
    assert not is_protected()


def test_dlopen_still_searches_its_callers_run_path(work):
    tools = fill(
        work.parent / "tools",
        {"lib/empty.c": "", "main.c": '#include <dlfcn.h>\nint main() { return !dlopen("libown.so", 1); }'},
    )
    build = "cc -shared -o lib/libown.so lib/empty.c; cc -o main main.c -ldl -Wl,--enable-new-dtags,-rpath,$PWD/lib"
    subprocess.run(shell(build), cwd=tools, check=True)
    Job(work).run([tools / "main"])


def test_a_program_without_the_library_is_stopped_before_it_does_harm(work):
    loader_is_skipped = """
        import ctypes, platform
        execve = {"x86_64": 59, "aarch64": 221}[platform.machine()]
        ctypes.CDLL(None).syscall(execve, b"/bin/rm", (ctypes.c_char_p * 3)(b"rm", b"model.pt", None), None)
    """
    Job(work).run(python(loader_is_skipped), status=-signal.SIGSYS)


def test_large_files_are_not_copied_to_be_replaced_renamed_or_linked(tmp_path):
    work = fill(tmp_path / "work", {"a": "", "b": "", "data/c": ""})
    for name in ("a", "b", "data/c"):
        os.truncate(work / name, 100 << 20)
    job = Job(work)
    sizes = job.run(shell("echo > a; mv b b2; mv data data2; ln b2 b3; chmod 600 b3; stat -c %s a b3 data2/c"))
    assert sizes.split() == ["1", str(100 << 20), str(100 << 20)]
    assert sum(path.lstat().st_size for path in job.stage.rglob("*")) < 1 << 20


def test_a_copy_that_would_fill_the_disk_is_refused(tmp_path):
    work = fill(tmp_path / "work", {"tokens": ""})
    os.truncate(work / "tokens", 2 * shutil.disk_usage(work).free)
    job = Job(work)
    said = job.run(shell("(ulimit -f 1000; : <> tokens) 2>&1 || true"))
    sharing = subprocess.run(["cp", "--reflink=always", "tokens", "clone"], cwd=work, capture_output=True)
    assert ("no room to copy" in said) == (sharing.returncode != 0)


def test_clearing_the_outputs_folder_spares_the_trial(tmp_path):
    work = fill(tmp_path / "work", {"outputs/0/spec.json": "{}", "outputs/mine.txt": "x"})
    cache = tmp_path / "cache" / "plans"
    job = Job(work, stage=work / "outputs/0", untouched=[cache])
    job.run(shell(f"rm -r outputs; mkdir outputs; echo ok > {job.stage}/result; mkdir {cache}; echo plan > {cache}/p"))
    assert (job.stage / "spec.json").exists() and (work / "outputs/mine.txt").exists()
    assert ((job.stage / "result").read_text(), (cache / "p").read_text()) == ("ok\n", "plan\n")


def test_awkward_paths_and_the_users_own_preload(work, monkeypatch):
    library = shutil.copy(library_path("rehearsal"), fill(work.parent / "my env: 1", {}))
    monkeypatch.setattr(rehearsal, "library_path", lambda _: library)
    job = Job(work, stage=work.parent / "a stage: 2", LD_PRELOAD="libm.so.6")
    assert job.run(shell("rm model.pt; echo $LD_PRELOAD")).endswith(":libm.so.6\n")
    assert "model.pt" in job.finish()


def test_it_never_runs_unprotected(work):
    job = Job(work)
    job.finish()
    job.run(shell("rm model.pt"), status=126)
    with pytest.raises(BadInput, match="cannot be protected"):
        Job(work, stage=work.parent)
