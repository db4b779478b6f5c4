"""`alloclab exec` over the mock card."""

import os
import signal
import subprocess
import sys

import mock_exec
import pytest

from alloclab.devices.units import MIB
from alloclab.traces.formats.readers import read_trace

TENSOR = "import sys, torch\nkept = torch.empty(77, dtype=torch.uint8, device='cuda')\n"
SAYS_ITS_BYTES = TENSOR + "print(torch.cuda.memory_allocated())"  # PyTorch's own allocator rounds them to 512


@pytest.fixture(scope="module")
def mock(tmp_path_factory):
    return mock_exec.build(tmp_path_factory.mktemp("mock"))


@pytest.fixture
def execute(mock, tmp_path):
    def run(keys, *command, **variables):
        line = [*mock_exec.EXEC, *keys.split(), "--", *command]
        return subprocess.run(line, env=mock | variables, cwd=tmp_path, capture_output=True, text=True, input="typed")

    return run


def test_the_job_keeps_its_input_output_files_and_status_and_gets_no_probe(execute, tmp_path):
    program = (
        SAYS_ITS_BYTES
        + """
print(input(), sys.argv[1:], file=sys.stderr)
open("saved", "w").close()
assert not [name for name in sys.modules if name.startswith(("alloclab.probe", "alloclab.trials", "yaml"))]
sys.exit(7)"""
    )
    done = execute("", sys.executable, "-c", program, "-v", "a b")
    assert (done.returncode, done.stdout, done.stderr) == (7, "77\n", "typed ['-v', 'a b']\n")
    assert os.listdir(tmp_path) == ["saved"]


def test_ctrl_c_reaches_the_job_once_and_a_closed_pipe_ends_it(mock, execute):
    program = "import time\ntry:\n    print(flush=True), time.sleep(60)\nexcept KeyboardInterrupt:\n    time.sleep(0.2)"
    line = [*mock_exec.EXEC, "--", sys.executable, "-c", program + "\n    raise SystemExit(5)"]
    with subprocess.Popen(line, env=mock, stdout=subprocess.PIPE, start_new_session=True) as job:
        job.stdout.readline()
        os.killpg(job.pid, signal.SIGINT)
        assert job.wait() == 5
    assert execute("", "sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


def test_a_command_that_sets_its_own_path_and_torchs_variable_still_gets_the_allocator(mock, execute, tmp_path):
    (tmp_path / "job.py").write_text(SAYS_ITS_BYTES)
    script = f"PYTHONPATH={mock['PYTHONPATH']} PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync {sys.executable} job.py"
    done = execute("-v", "SCRIPT=" + script, "sh", "-c", 'eval "$SCRIPT"')
    assert done.stdout == "77\n"
    assert "backend:cudaMallocAsync is dropped" in done.stderr and "remap serves cuda:0" in done.stderr


def test_a_snapshot_of_an_oom_gives_the_true_room_although_views_have_more_addresses(execute, tmp_path):
    program = """
import torch
take = lambda mib: torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
torch.cuda.memory._record_memory_history()
kept = [take(2000) for _ in range(10)][1::2]
take(9000)
try:
    take(14000)
except torch.OutOfMemoryError:
    torch.cuda.memory._dump_snapshot("oom.pickle")"""
    assert execute("", sys.executable, "-c", program).returncode == 0
    trace = read_trace(tmp_path / "oom.pickle")
    assert (trace.allocator, trace.peak_live_bytes, trace.has_segments) == ("remap", 20000 * MIB, False)
    assert trace.card_bytes == trace.cap_bytes == (24135 - 371) * MIB


@pytest.mark.slow
def test_each_rank_of_torchrun_gets_a_pool_and_the_launcher_none(execute, tmp_path):
    (tmp_path / "job.py").write_text(TENSOR + "sys.stdout.write(f'{torch.cuda.memory_allocated()}\\n')")
    torchrun = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc_per_node=2 job.py"
    done = execute("-v allocator=arena", sys.executable, *torchrun.split())
    assert (done.returncode, done.stdout, done.stderr.count("arena serves")) == (0, "77\n77\n", 2), done.stderr


def test_one_of_pytorchs_allocators_is_only_its_variable(execute):
    shown = "echo $PYTORCH_CUDA_ALLOC_CONF $PYTORCH_ALLOC_CONF $LD_PRELOAD"
    done = execute("allocator=expandable allocator.max_split_size_mb=64", "sh", "-c", shown, PYTORCH_ALLOC_CONF="x:1")
    assert done.stdout == "max_split_size_mb:64,expandable_segments:True\n"


@pytest.mark.parametrize(
    ("keys", "command", "variables", "says"),
    [
        ("", "touch ran", {"STUB_DRIVER": "13000 100"}, "exec runs a job on a real card"),
        ("", "touch ran", {"LD_LIBRARY_PATH": "", "CUDA_VISIBLE_DEVICES": ""}, "exec runs a job on a real card"),
        ("device=rtx3090", "touch ran", {}, "device=rtx3090 has no part in exec"),
        ("allocator=best", "touch ran", {}, "allocator must be one of"),
        ("allocator.colour=red", "touch ran", {}, "colour"),
        ("allocator=planned", "touch ran", {}, "has no plan"),
        ("budget=99GiB", "touch ran", {}, "at most the card's 23.57 GiB"),
        ("utilization=nan", "touch ran", {}, "must be above the context's"),
        ("allocator=caching budget=9GiB", "touch ran", {}, "takes no cap here"),
        ("", "no-such-program", {}, "no-such-program was not found"),
        ("", f"{sys.executable} -uI -c open('ran','w')", {}, "leave out -E, -I and -S"),
        ("", "", {}, "give the job's command after --"),
    ],
)
def test_it_runs_nothing_after(execute, tmp_path, keys, command, variables, says):
    done = execute(keys, *command.split(), **variables)
    assert (done.returncode, os.listdir(tmp_path)) == (2, [])
    assert says in " ".join(done.stderr.split())


def test_a_release_that_has_not_been_checked_ends_the_job_at_its_import(mock, execute, tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("from . import version\n__version__ = version.__version__")
    (tmp_path / "torch/version.py").write_text("__version__, cuda = '2.99.0', '13.0'")
    done = execute("", sys.executable, "-c", "try:\n    import torch\nfinally:\n    print('it went on')")
    assert (done.returncode, done.stdout) == (2, "")
    assert "and the job has 2.99.0" in done.stderr


def test_a_job_that_installs_another_allocator_is_ended(execute):
    program = "import torch\ntorch.cuda.memory.change_current_allocator(torch.cuda.memory._get_current_allocator())"
    done = execute("", sys.executable, "-c", program)
    assert done.returncode == 2 and "a pluggable allocator of its own" in done.stderr


def test_a_backend_that_fails_its_proof_ends_the_job_before_its_first_tensor(mock, execute, tmp_path):
    (tmp_path / "broken.py").write_text(
        "from alloclab.allocators.remap import Remap\n"
        "class Broken(Remap):\n    def _prove_active(self): self._require_of_driver(b'its pages differ')"
    )
    program = "try:\n    import torch\n    torch.empty(1, device='cuda')\nfinally:\n    print('it went on')"
    path = f"{mock['PYTHONPATH']}:{tmp_path}"
    done = execute("allocator.backend=broken.Broken", sys.executable, "-c", program, PYTHONPATH=path)
    assert (done.returncode, done.stdout) == (2, "")
    assert "remap cannot start: its pages differ" in done.stderr
