"""Jobs in a Python environment that has torch and nothing of ours: `make environment-check ENVIRONMENT=FOLDER`."""

import json
import subprocess
from pathlib import Path

import pytest

from alloclab.devices.torch_build import release_of, torch_build
from alloclab.devices.units import GIB, MIB
from alloclab.traces.format import Trace

pytestmark = pytest.mark.environment

WEIGHT_BYTES = 4 * 4096 * 4096 * 4
TRAIN = """
import os, sys, torch, torch.distributed as dist
how = sys.argv[1]
if how in ("ddp", "gloo", "fsdp1", "fsdp2"):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("gloo" if how == "gloo" else "nccl")
    for operation, expected in ((dist.ReduceOp.SUM, 12), (dist.ReduceOp.MAX, 3)):
        dist.all_reduce(count := torch.tensor(3, device="cuda"), operation)
        assert count.item() == expected
    dist.broadcast(count := torch.tensor(7 + dist.get_rank(), device="cuda"), 0)
    assert count.item() == 7
model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, bias=False) for _ in range(4))).cuda()
if how in ("ddp", "gloo"):
    model = torch.nn.parallel.DistributedDataParallel(model)
elif how == "fsdp1":
    from torch.distributed.fsdp import FullyShardedDataParallel, wrap
    model = FullyShardedDataParallel(model, auto_wrap_policy=wrap.ModuleWrapPolicy([torch.nn.Linear]))
elif how == "fsdp2":
    from torch.distributed._composable.fsdp import fully_shard
    for part in (*model, model):
        fully_shard(part)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    model(torch.randn(64, 4096, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
INTERLEAVED = """
import torch, torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, ScheduleInterleaved1F1B
torch.Tensor.numpy = lambda tensor: memoryview(bytes(tensor.tolist()))  # PyTorch receives objects through NumPy
dist.init_process_group("nccl")
torch.cuda.set_device(rank := dist.get_rank())
parts = [torch.nn.Linear(4096, 4096, bias=False).cuda() for _ in range(2)]
stages = [PipelineStage(part, rank + 2 * turn, 4, torch.device("cuda", rank)) for turn, part in enumerate(parts)]
schedule, x = ScheduleInterleaved1F1B(stages, 4, loss_fn=torch.nn.functional.mse_loss), torch.ones(64, 4096).cuda()
schedule.step(*[x] * (rank == 0), target=x if rank == 1 else None)
assert all(part.weight.grad is not None for part in parts)
"""
LATE_SAMPLES = """
import torch
net = torch.nn.Linear(8, 8).cuda()
optimizer = torch.optim.SGD(net.parameters(), 0.1)
class Rows(torch.utils.data.Dataset):
    def __len__(self): return 500
    def __getitem__(self, _): return torch.ones(20_000 if 60 <= self.epoch < 70 else 8)
rows = Rows()
for rows.epoch in range(100):
    for batch in torch.utils.data.DataLoader(rows, None, num_workers=1):
        torch.empty(len(batch) << 20, dtype=torch.uint8, device="cuda")
        net(torch.ones(8, device="cuda")).sum().backward()
        optimizer.step()
"""
TOO_MUCH = """
import torch
kept = torch.empty(20 << 30, dtype=torch.uint8, device="cuda")
try:
    torch.empty(9 << 30, dtype=torch.uint8, device="cuda")
except torch.OutOfMemoryError:
    more = torch.empty(8 << 30, dtype=torch.uint8, device="cuda")
"""
COMPILED = """
import torch
x = torch.empty(1 << 28, device="cuda")
compiled = torch.compile(lambda x: (x.sin() + x.cos() * x.exp()).sum())
for _ in range(3):
    compiled(x)
assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
"""
ATTENTION = """
import torch
q = torch.empty(1, 32, 4096, 128, dtype=torch.bfloat16, device="cuda")
mask = torch.ones(4096, 4096, dtype=torch.bool, device="cuda")
torch.nn.functional.scaled_dot_product_attention(q, q[:, :8], q[:, :8], attn_mask=mask, enable_gqa=True)
"""


@pytest.fixture(scope="module")
def folder(request):
    if (given := request.config.getoption("--environment")) is None:
        pytest.skip("needs an environment to run in: make environment-check")
    return request.config.invocation_params.dir / given


@pytest.fixture(scope="module")
def versions(folder):
    program = (
        "import json, platform, torch\n"
        "print(json.dumps(dict(python=platform.python_version(), torch=torch.__version__, cuda=torch.version.cuda)))"
    )
    return json.loads(subprocess.check_output([folder / "bin/python", "-c", program]))


@pytest.fixture
def run(folder, tmp_path, trials):
    """As a user who has activated the environment."""

    def run_job(program, line="", command="python job.py"):
        (tmp_path / "job.py").write_text(program)
        (result,) = trials(f"device=rtx3090 {line} --", *command.split(), PATH=f"{folder}/bin:/usr/bin:/bin")
        assert Path(result["environment"]).samefile(folder), result.get("reason")
        return result

    return run_job


@pytest.mark.parametrize("allocator", ["caching", "expandable", "remap", "rmm", "planned"])
def test_eager_training(run, versions, allocator):
    result = run(TRAIN, f"steps=null allocator={allocator}", "python job.py eager")
    assert (result["status"], result["allocator"], result.get("doubt_codes")) == ("ok", allocator, None), result
    assert versions.items() <= result["versions"].items()
    kinds = result["peak_by_kind"]
    assert (kinds["parameters"], kinds["gradients"], kinds["optimizer"]) == (
        WEIGHT_BYTES,
        WEIGHT_BYTES,
        2 * WEIGHT_BYTES,
    )
    assert Trace.load(result["folder"] / "trace.zip").peak_live_bytes == result["peak_live_bytes"]
    assert "job.py:" in result["peak_holders"][0]["line"]


@pytest.mark.parametrize("allocator", ["caching", "arena"])
def test_an_oom(run, allocator):
    result = run(TOO_MUCH, f"allocator={allocator}")
    oom = result["oom"]
    assert (oom["verdict"], oom["live_bytes"], oom["requested_bytes"]) == ("capacity", 20 * GIB, 8 * GIB)
    assert oom["uncapped"]["peak_live_bytes"] == 29 * GIB and "job.py:7" in oom["requested_at"]


def test_a_remedy_of_ours_needs_nothing_installed(run):
    program = """
import torch
def hold(mib): return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
kept = [hold(4) for _ in range(200)][::2]
more = hold(300)
"""
    assert run(program, "budget=1280MiB")["remedy"].endswith("\nalloclab exec allocator=remap -- python job.py")


@pytest.mark.parametrize(("how", "share"), [("ddp", 1), ("gloo", 1), ("fsdp1", 4), ("fsdp2", 4)])
def test_one_rank_of_four(run, how, share):
    result = run(TRAIN, "rank=auto" if how == "ddp" else "rank=0", f"torchrun --nproc_per_node=4 job.py {how}")
    assert (result["status"], result.get("world_size"), result.get("doubt_codes")) == ("ok", 4, None), result
    assert result["peak_by_kind"]["optimizer"] == 2 * WEIGHT_BYTES // share


@pytest.mark.parametrize("how", ["ddp", "fsdp2"])
def test_a_rank_has_the_same_peak_under_remap(run, how):
    command = f"torchrun --nproc_per_node=4 job.py {how}"
    caching, remap = (run(TRAIN, f"rank=0 allocator={name}", command) for name in ("caching", "remap"))
    assert (remap["status"], remap.get("doubt_codes")) == ("ok", None), remap
    assert remap["peak_live_bytes"] == pytest.approx(caching["peak_live_bytes"], rel=0.01)


def test_an_interleaved_pipeline_infers_its_shapes(run, versions):
    if release_of(versions["torch"]) < (2, 6):
        pytest.skip("this release infers no shapes")
    result = run(INTERLEAVED, command="torchrun --nproc_per_node=2 job.py")
    assert (result["status"], result.get("doubt_codes")) == ("ok", None), result
    assert [peak_bytes > WEIGHT_BYTES for peak_bytes in result["rank_peaks"].values()] == [True, True]


def test_compiled_code_is_fused_or_refused_by_name(run, versions):
    result = run(COMPILED)
    if release_of(versions["torch"]) < (2, 8):
        assert result["status"] == "unsupported" and "torch.compile" in result["reason"]
    else:
        assert result["status"] == "ok", result["reason"]
        assert GIB < result["peak_live_bytes"] < GIB + 64 * MIB  # eager, it is four times that


def test_attention_is_the_releases_own_choice(run, versions):
    """From 2.11 an H100 prefers cuDNN's, which takes a mask with grouped heads. The math kernel builds all the
    scores."""
    result = run(ATTENTION, "device=h100_80gb")
    assert (result["peak_live_bytes"] < 256 * MIB) == (release_of(versions["torch"]) >= (2, 11))


def test_its_cudnn_sizes_workspaces(run, versions):
    program = """
import torch
layer = torch.nn.Conv3d(48, 48, 3, padding=1, bias=False).to("cuda", torch.float16).requires_grad_(False)
layer(torch.empty(1, 48, 128, 256, 256, device="cuda", dtype=torch.float16))  # 768 MiB in, and as much out
"""
    result, is_known = run(program, "device=a100_80gb"), release_of(versions["torch"]) >= (2, 8)
    assert any("cuDNN's workspaces are unknown" in each for each in result["inexact"]) != is_known
    assert result["peak_live_bytes"] == pytest.approx((4 if is_known else 2) * 768 * MIB, rel=0.01)


def test_the_job_gets_none_of_our_packages_and_may_set_its_own_path(run, folder, tmp_path):
    program = (
        "import importlib.util, sys, torch\ntorch.ones(9, device='cuda')\n"
        "found = [importlib.util.find_spec(name) for name in ('hydra', 'mlflow', 'numpy', 'psutil', 'pydantic', "
        "'yaml')]\n"
        "assert all(each.origin.startswith(sys.prefix) for each in found if each), found\n"
        "assert torch.cuda.memory._snapshot()['device_traces'][0][1]['size'] == 36\n"
    )
    (tmp_path / "job.sh").write_text("PYTHONPATH=. python job.py\n")
    result = run(program, command="bash job.sh")
    assert (result["status"], result["peak_live_bytes"]) == ("ok", 36), result.get("reason")


def test_an_editable_install_of_another_alloclab_is_not_taken_for_the_probe(run, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("""
import sys
class Editable:
    def find_spec(name, *_):
        assert not name.startswith("alloclab"), name
sys.meta_path.insert(0, Editable)
""")
    (tmp_path / "job.sh").write_text("PYTHONPATH=. python job.py\n")
    result = run("import torch\ntorch.ones(9, device='cuda')", command="bash job.sh")
    assert (result["status"], result.get("peak_live_bytes")) == ("ok", 36), result.get("reason")


def test_a_note_says_when_replays_used_another_torch(run, versions):
    program = "import torch\nkept = torch.empty(3 << 30, dtype=torch.uint8, device='cuda')"
    notes = " ".join(run(program, "budget=2GiB")["notes"])
    is_another = release_of(versions["torch"]) != release_of(torch_build()[0])
    assert ("replays used the allocator of alloclab's own torch" in notes) == is_another


def test_its_python_leaps_to_a_test_in_a_function_that_is_followed_only_now_and_then(run):
    result = run(LATE_SAMPLES, "budget=12GiB rerun_uncapped=false")
    assert (result["status"], result["reached_step"]) == ("oom", 60 * 500)
