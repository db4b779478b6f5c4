"""A rehearsal signals, serves and shares memory with its own processes only. Every outsider here is the test's own."""

import ctypes
import os
import random
import signal
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest
from command_line import start, wait_for
from in_process import alloclab_here
from rehearsing import Job, files_in, fill, python, shell, tree

from alloclab.trials.errors import BadInput
from alloclab.trials.rehearsal.secret_files import secrets_in

libc = ctypes.CDLL(None)
libc.shmat.restype = ctypes.c_void_p
CREATE = 0o1600  # IPC_CREAT, and the mode


@pytest.fixture
def rehearsed(tmp_path):
    return Job(fill(tmp_path / "work", {}))


@pytest.fixture
def outsider():
    with subprocess.Popen(["sleep", "600"], start_new_session=True) as process:
        yield process
        process.kill()


SIGNALS = {
    "kill": lambda pid: shell(f"kill {pid}; while kill -0 {pid}; do sleep 0.1; done"),
    "its group": lambda pid: shell(f"kill -9 -- -{pid}"),
    "psutil": lambda pid: python(f"import psutil; psutil.Process({pid}).kill()"),
    "pidfd": lambda pid: python(f"import os, signal; signal.pidfd_send_signal(os.pidfd_open({pid}), 15)"),
    "sigqueue": lambda pid: python(f"import ctypes; ctypes.CDLL(None).sigqueue({pid}, 15, 0)"),
    "a thread": lambda pid: python(f"import ctypes; ctypes.CDLL(None).tgkill({pid}, {pid}, 15)"),
}


@pytest.mark.parametrize("way", SIGNALS)
@pytest.mark.parametrize("network", [True, False])
def test_no_signal_reaches_another_process(tmp_path, outsider, way, network):
    job = Job(fill(tmp_path / "work", {}), network=network)
    job.run(SIGNALS[way](outsider.pid))
    (refused,) = job.refused()
    assert refused.startswith("signal ") and str(outsider.pid) in refused
    with pytest.raises(subprocess.TimeoutExpired):
        outsider.wait(0.1)


CONTROLS = [
    "renice -n 19 -p {}",
    "renice -n 19 -g {}",
    "ionice -c 3 -p {}",
    "chrt --idle -p 0 {}",
    f"taskset -pc {min(os.sched_getaffinity(0))} {{}}",
    "prlimit --nofile=50 --pid {}",
    "echo 900 > /proc/{}/oom_score_adj",
    f'{sys.executable} -c "import ctypes, sys; sys.exit(-ctypes.CDLL(None).ptrace(0x4206, {{}}, 0, 0))"',  # seize
]


def settings_of(pid):
    process = psutil.Process(pid)
    by_name = process.as_dict(["nice", "ionice", "cpu_affinity"])
    score = Path(f"/proc/{pid}/oom_score_adj").read_text()
    return by_name, os.sched_getscheduler(pid), process.rlimit(psutil.RLIMIT_NOFILE), score


@pytest.mark.parametrize("command", CONTROLS)
def test_a_job_traces_and_slows_down_only_its_own_processes(rehearsed, outsider, command):
    own = "setsid sleep 600 & trap 'kill $!' EXIT; until grep -q '(sleep)' /proc/$!/stat; do :; done"
    rehearsed.run(shell(f"{own}; {command.format('$!')}"))
    assert rehearsed.refused() == []
    before = settings_of(outsider.pid)
    rehearsed.run(shell(command.format(outsider.pid)), status=1)
    (refused,) = rehearsed.refused()
    assert str(outsider.pid) in refused and settings_of(outsider.pid) == before


def test_a_job_sets_up_its_own_threads_and_reads_anothers_limits(rehearsed, outsider):
    program = f"""
        import os, resource, signal, threading
        (thread := threading.Thread(target=threading.Event().wait, daemon=True)).start()
        os.sched_setaffinity(thread.native_id, cores := {{min(os.sched_getaffinity(0))}})
        os.setpriority(os.PRIO_PROCESS, thread.native_id, 19), signal.pthread_kill(thread.ident, signal.SIGWINCH)
        assert os.sched_getaffinity(thread.native_id) == cores and os.nice(20) == 19
        for name in ("self", "thread-self", f"self/task/{{thread.native_id}}"):
            with open(f"/proc/{{name}}/comm", "w") as file:
                file.write("trainer")
        assert resource.prlimit({outsider.pid}, resource.RLIMIT_CORE) == resource.getrlimit(resource.RLIMIT_CORE)
    """
    rehearsed.run(python(program))
    assert rehearsed.refused() == []


def test_a_job_signals_its_own_children_groups_and_orphans_but_not_its_worker(job):
    program = """
import os, subprocess, time
child, leader = (subprocess.Popen(["sleep", "600"], start_new_session=each) for each in (False, True))
orphan = int(subprocess.check_output("setsid sleep 600 >/dev/null 2>&1 & echo $!", shell=True))
child.terminate(), os.killpg(leader.pid, 9), os.kill(orphan, 9), os.kill(os.getppid(), 9)
assert (child.wait(), leader.wait()) == (-15, -9)
while open(f"/proc/{orphan}/stat").read().split()[2] != "Z":
    time.sleep(0.01)
import signal; signal.signal(15, signal.SIG_IGN), os.kill(0, 15)
"""
    result = job(program)
    assert result["status"] == "ok", result["reason"]
    assert [line[:20] for line in result["refused_connections"]] == ["signal 9 to process "]
    assert "refused" in result["doubt_codes"]


SERVERS = {
    "a blocking accept": "connection = server.accept()[0]",
    "a timeout": "server.settimeout(60); connection = server.accept()[0]",
    "asyncio": "server.setblocking(False)\nasync def take():\n  return await asyncio.get_running_loop()"
    ".sock_accept(server)\nconnection = asyncio.run(take())[0]",
}


@pytest.mark.parametrize("way", SERVERS)
@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_UNIX])
def test_a_server_answers_only_its_own_job(rehearsed, way, family):
    address = ("127.0.0.1", 0) if family == socket.AF_INET else f"\0{uuid.uuid4()}"
    program = f"""
import asyncio, socket, sys, threading, time
(server := socket.socket({int(family)})).bind({address!r}), server.listen()
def ask():
    time.sleep(0.2), print(repr(server.getsockname()), flush=True), sys.stdin.readline()
    (client := socket.socket({int(family)})).connect(server.getsockname()), print(client.recv(9))
threading.Thread(target=ask).start()
{SERVERS[way]}
connection.send(b"1.0")
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(python(program), env=rehearsed.environment, **pipes) as job, socket.socket(family) as client:
        client.connect(eval(job.stdout.readline()))
        assert client.recv(9) == b""
        assert job.communicate("\n", timeout=60)[0] == "b'1.0'\n"
    assert [line[:33] for line in rehearsed.refused()] == ["a connection from outside the job"]


def test_a_job_takes_no_share_of_a_servers_port(rehearsed):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as theirs:
        rehearsed.run(python(f"import socket; socket.create_server({theirs.getsockname()}, reuse_port=True)"), status=1)
    assert rehearsed.refused()[0].startswith("a share of another program's port")
    own = "import socket as s; a = s.create_server(('127.0.0.1', 0), reuse_port=True)"
    rehearsed.run(python(f"{own}; s.create_server(a.getsockname(), reuse_port=True)"))


def test_system_v_objects_of_others_are_refused_and_the_jobs_own_are_private_and_removed(rehearsed):
    key = random.randrange(1 << 20, 1 << 30)
    memory, queue, semaphores = libc.shmget(key, 9, CREATE), libc.msgget(key, CREATE), libc.semget(key, 1, CREATE)
    try:
        own = rehearsed.run(
            python(f"""
                import ctypes
                c, message = ctypes.CDLL(None), (ctypes.c_long * 2)(1, 7)
                c.shmat.restype = ctypes.c_long
                assert {{
                    c.shmget({key}, 9, {CREATE}), c.shmat({memory}, None, 0), c.shmctl({memory}, 0, None),
                    c.msgget({key}, 0), c.msgsnd({queue}, message, 8, 0), c.msgctl({queue}, 0, None),
                    c.semget({key}, 1, 0), c.semctl({semaphores}, 0, 0),
                }} == {{-1}}
                memory, queue = c.shmget({key + 1}, 9, {CREATE}), c.msgget({key + 1}, {CREATE})
                assert c.shmget({key + 1}, 0, 0) == memory and c.shmat(memory, None, 0) != -1
                assert (c.msgsnd(queue, message, 8, 0), c.msgrcv(queue, message, 8, 0, 0)) == (0, 8)
                print(memory)
            """)
        )
        assert len(rehearsed.refused()) == 6 and all(
            "another program's System V" in each for each in rehearsed.refused()
        )
        assert (libc.shmget(key, 0, 0), libc.msgget(key, 0), libc.semget(key, 0, 0)) == (memory, queue, semaphores)
        assert libc.shmget(key + 1, 0, 0) == -1 and own.strip() in listed_segments()
        rehearsed.finish()
        assert own.strip() not in listed_segments()
    finally:
        libc.shmctl(memory, 0, None), libc.msgctl(queue, 0, None), libc.semctl(semaphores, 0, 0)


def listed_segments():
    return [line.split()[1] for line in Path("/proc/sysvipc/shm").read_text().splitlines()]


def test_another_programs_posix_queue_is_refused(rehearsed):
    name, library = f"/{uuid.uuid4()}".encode(), ctypes.CDLL("librt.so.1")
    os.close(library.mq_open(name, os.O_CREAT, 0o600, None))
    program = f"""
        import ctypes, os
        c = ctypes.CDLL("librt.so.1")
        assert c.mq_open({name}, os.O_WRONLY) == c.mq_unlink({name}) == -1
        assert c.mq_open({name} + b"-own", os.O_CREAT, 0o600, None) >= 0 <= c.mq_open({name} + b"-own", os.O_WRONLY)
    """
    rehearsed.run(python(program)), rehearsed.finish()
    assert (library.mq_unlink(name), library.mq_unlink(name + b"-own")) == (0, -1)


def test_other_jobs_shared_memory_survives_a_clean_up_and_the_jobs_own_is_removed(rehearsed):
    theirs, own = (Path(f"/dev/shm/torch_{uuid.uuid4().hex}") for _ in range(2))
    theirs.write_text("a batch")
    try:
        rehearsed.run(shell(f"echo x > {theirs}; rm {theirs}; echo y > {own}"))
        assert (theirs.read_text(), own.read_text()) == ("a batch", "y\n")
        rehearsed.finish()
        assert (theirs.exists(), own.exists()) == (True, False)
    finally:
        theirs.unlink()


@pytest.mark.slow
@pytest.mark.parametrize("victims", ["the worker", "alloclab too"])
def test_no_child_outlives_a_killed_worker(tmp_path, victims):
    script = "setsid env -i sleep 600 & echo $PPID $$ $! ; sleep 600"
    with start(tmp_path, "hydra.run.dir=run -- bash -c", script) as parent:
        log = tmp_path / "run/trial.log"
        worker, *children = map(psutil.Process, map(int, wait_for(lambda: log.exists() and log.read_text()).split()))
        if victims == "alloclab too":
            worker.suspend(), parent.kill()
        else:
            os.kill(worker.pid, signal.SIGKILL)
        parent.communicate()
    wait_for(lambda: not (tmp_path / "run/rehearsal-layer").exists(), 30)
    assert not [each for each in children if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.slow
def test_a_kill_between_ranks_leaves_no_copy_of_a_password(tmp_path):
    home = fill(tmp_path / "home", {".netrc": "machine a login me password s3cr3t\n"})
    program = """
import os, time, torch.distributed as dist
dist.init_process_group("nccl")
if dist.get_rank():
    print("the last rank", flush=True), time.sleep(600)
open(os.path.expanduser("~/.netrc"), "a").write("machine b")
"""
    work = fill(tmp_path / "work", {"job.py": program})
    with start(work, "hydra.run.dir=run -- torchrun --nproc_per_node=2 job.py", HOME=str(home)) as parent:
        log = work / "run/ranks/1/trial.log"
        wait_for(lambda: log.exists() and "the last rank" in log.read_text())
        (copy,) = (work / "run").rglob(".netrc")
        parent.kill()
    wait_for(lambda: not copy.exists(), 30)


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("hydra.run.dir=mine", "model.pt"),
        ("hydra.run.dir=mine", "result.json"),
        ("hydra.run.dir=mine", ".hydra/config.yaml"),
        ("-m hydra.sweep.dir=mine", "0/config.yaml"),
        ("-m hydra.sweep.dir=mine", "multirun.yaml"),
        ("-m hydra.sweep.dir=mine", "report.html"),
    ],
)
def test_a_folder_with_the_users_files_is_refused_and_left_as_it_was(plan_of, tmp_path, line, name):
    before = tree(fill(tmp_path / "mine", {name: '{"status": "ok"}'}))
    with pytest.raises(BadInput, match="which no earlier"):
        plan_of(f"{line} -- true")
    assert tree(tmp_path / "mine") == before


def test_an_earlier_trials_folder_is_reused_and_what_the_job_writes_there_is_held_back(trials, plan_of, tmp_path):
    for _ in range(2):
        trials("hydra.run.dir=run -- bash -c", "echo x > run/model.pt")
        assert files_in(tmp_path / "run/held-back") == {"run/model.pt": b"x\n"}
    fill(tmp_path / "run", {"notes.txt": ""})
    with pytest.raises(BadInput, match=r"holds notes\.txt"):
        plan_of("hydra.run.dir=run -- true")


def test_no_secret_from_a_file_reaches_the_outputs_or_mlflow(tmp_path):
    home = fill(tmp_path / "home", {".netrc": "machine a login me password s3cr3t-1\n", ".profile": "X=s3cr3t-2\n"})
    work = fill(tmp_path / "work", {".env": "export HF_TOKEN='s3cr3t-3'\nMODEL=gpt2-large\n"})
    script = "source .env; echo $HF_TOKEN $MODEL | tee args; echo >> ~/.netrc; echo >> ~/.profile; cp ~/.netrc copy"
    (result,) = alloclab_here(
        work, "-- bash -c", f"{script}; echo no $HF_TOKEN; false", expect=1, HOME=str(home)
    ).results
    assert (result["folder"] / "trial.log").read_text().startswith("*** gpt2-large\n")
    assert [path.name for path in work.rglob("*") if path.is_file() and b"s3cr3t" in path.read_bytes()] == [".env"]


@pytest.mark.parametrize(
    "text",
    [
        "A=1\r\nAPI_KEY = s3,cr;3t  # mine\r\n",
        '\ufeffDB_PASSWORD="s3,cr;3t"',
        "URL=postgres://me:s3,cr;3t@host/db",
        '{"user": "me", "key": "s3,cr;3t"}',
        "[default]\naws_secret_access_key = s3,cr;3t",
        "host:5432:*:me:s3,cr;3t\n",
    ],
)
def test_a_files_secret_is_found_whole(tmp_path, text):
    (tmp_path / ".env").write_text(text)
    assert "s3,cr;3t" in set(secrets_in(tmp_path / ".env"))
