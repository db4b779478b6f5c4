"""Distributed jobs: one rank runs at a time on the virtual GPU, and on real cards each is measured on its own."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from textwrap import dedent

import pytest

from alloclab.devices import nccl
from alloclab.devices.libraries import library_path
from alloclab.devices.presets import virtual_card
from alloclab.devices.torch_build import release_of, torch_build
from alloclab.devices.units import GIB, MIB
from alloclab.experiments.sweeps import local
from alloclab.probe.capture import Capture
from alloclab.trials.conclusion import conclude
from alloclab.trials.job.process_report import ProcessReport
from alloclab.trials.job.supervisor import JobExit
from alloclab.trials.job.whole_run import run_of_job
from alloclab.trials.rehearsal.layer import Layer
from alloclab.trials.run import FINISHED, Run
from alloclab.trials.trial_process import TrialProcess

HERE = Path(__file__).parents[1]
RANK = HERE / "scripts/one_of_many_ranks.py"
WEIGHTS = 6 * 1024 * 1024
RING_BYTES = 24 * (10 + 2) * MIB  # on an NVLink card: the channels, times the two allocations that NCCL logs for each
SHARP_BYTES, KERNEL_BYTES = 16 * 2 * 8 * MIB, (110 + 264) * MIB  # for 8 ranks of a machine; on an H100
OTHER_RANK_BYTES = 528 * MIB if release_of(torch_build()[0]) >= (2, 15) else 0  # where `nccl` means `nccl2`


def seen_by(result):
    assert result["status"] == "ok", (result["folder"] / "trial.log").read_text()
    return json.loads(re.search("^saw (.*)", (result["folder"] / "trial.log").read_text(), re.MULTILINE)[1])


def test_torchrun_runs_the_chosen_rank_alone_and_opens_no_socket(trials):
    (result,) = trials(
        "device=h100_80gb budget=10GiB rank=11 steps=null -- torchrun --nnodes=128 --nproc_per_node=8",
        *("--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0", RANK),
        *("place", "values", "gloo", "ddp", "held_by_record_stream", "sockets"),
    )
    assert seen_by(result) == {
        "place": [11, 1024, "cuda:3", 8, "1"],
        "values": [3 * 1024, 3, 11 * 1024, [2 * 1024], {"tokens": 7}, ["run"]],
        "gloo": [1024, WEIGHTS],
        "ddp": WEIGHTS,
        "held_by_record_stream": [False, True],
        "sockets": 0,
    }
    assert (result["world_size"], result["rank"], result.get("doubts")) == (1024, 11, None)
    nccl_bytes = KERNEL_BYTES + RING_BYTES + SHARP_BYTES + 7 * OTHER_RANK_BYTES
    assert result["outside_allocator_bytes"] == virtual_card("h100_80gb").context_bytes + nccl_bytes
    assert 0 <= 10 * GIB - result["outside_allocator_bytes"] - result["cap_bytes"] < 2 * MIB


@pytest.mark.slow
def test_sharded_jobs_hold_their_share_and_the_same_peak_under_every_allocator(trials):
    allocators = "caching,expandable,rmm,arena,remap"
    results = trials(
        f"-m device=h100_80gb steps=null rank=0 allocator={allocators} -- torchrun --nproc_per_node=8",
        *(RANK, "ddp", "fsdp1", "fsdp2_over_tensor_parallel"),
    )
    for result in results:
        assert seen_by(result) == {"ddp": WEIGHTS, "fsdp1": WEIGHTS // 8, "fsdp2_over_tensor_parallel": WEIGHTS // 8}
        sharp_bytes = SHARP_BYTES + SHARP_BYTES // 2  # the whole world, and a mesh of 4 by 2
        nccl_bytes = KERNEL_BYTES + 3 * RING_BYTES + sharp_bytes + (7 + 3 + 1) * OTHER_RANK_BYTES
        assert result["outside_allocator_bytes"] == virtual_card("h100_80gb").context_bytes + nccl_bytes
        assert "doubts" not in result
    assert len({result["peak_live_bytes"] for result in results}) == 1


@pytest.mark.slow
def test_nccl2_splits_its_groups_under_pytorchs_allocator_and_ours(trials):
    caching, remap = trials(
        "-m device=h100_80gb steps=null rank=0 allocator=caching,remap -- torchrun --nproc_per_node=8",
        *(RANK, "ddp", "fsdp2_over_tensor_parallel"),
        TORCH_DIST_USE_NCCL2="1",
    )
    assert seen_by(caching) == {"ddp": WEIGHTS, "fsdp2_over_tensor_parallel": WEIGHTS // 8}
    nccl_bytes = KERNEL_BYTES + 3 * RING_BYTES + SHARP_BYTES + SHARP_BYTES // 2 + (7 + 3 + 1) * 528 * MIB
    assert caching["outside_allocator_bytes"] == virtual_card("h100_80gb").context_bytes + nccl_bytes
    assert (remap["status"], remap["peak_live_bytes"]) == ("ok", caching["peak_live_bytes"])
    assert remap["cap_bytes"] == caching["cap_bytes"]


@pytest.mark.parametrize(
    ("release", "backend", "variable", "expected"),
    [
        ("2.14.1", "nccl", None, False),
        ("2.14.1", "nccl2", "0", True),
        ("2.15.0", "undefined", None, True),
        ("2.15.0", "cpu:gloo,cuda:nccl", None, True),
        ("2.15.0", "nccl", "0", False),
        ("2.15.0", "nccl-legacy", None, False),
        ("2.16.0", "nccl", "0", True),
        ("2.16.0", "gloo", None, False),
    ],
)
def test_which_backend_is_nccl2(monkeypatch, release, backend, variable, expected):
    monkeypatch.setattr(nccl, "torch_build", lambda: (release, "13.0"))
    monkeypatch.setattr(os, "environ", {"TORCH_DIST_USE_NCCL2": variable} if variable else {})
    assert nccl.is_nccl2(backend) == expected


@pytest.mark.slow
def test_a_shell_scripts_ranks_that_differ_are_doubted_and_steps_end_the_whole_script(tmp_path, trials):
    launch = f"CUDA_VISIBLE_DEVICES=4,5,6 python -m torch.distributed.run --nproc_per_node=gpu {RANK} differ ddp"
    (tmp_path / "go.sh").write_text(f"{launch}\nexit 3\n")
    (result,) = trials("steps=2 rank=0 -- sh go.sh")
    assert (result["status"], result["world_size"], result["steps"]) == ("ok", 3, 2)
    assert result["peak_host_bytes"] > 300 * MIB  # the rank's, though its launcher never waited for it
    assert sorted(result["doubt_codes"]) == ["ranks_differ", "stopped_early"]  # its broadcast is too small to matter


@pytest.mark.slow
def test_a_distributed_checkpoint_of_one_ranks_shards_is_saved(trials):
    (result,) = trials("-- torchrun --nproc_per_node=4", RANK, "checkpoint")
    assert seen_by(result) == {"checkpoint": 6}


SPAWNS = """
    import sys, torch, torch.distributed as dist, torch.multiprocessing as mp
    def work(rank, queue):
        dist.init_process_group("nccl", "tcp://127.0.0.1:0", rank=rank, world_size=3)
        torch.empty((13_000 + rank) << 20, dtype=torch.uint8, device=rank)
        queue and queue.put(rank)
    if __name__ == "__main__":
        queue = mp.get_context("spawn").SimpleQueue() if sys.argv[1:] else None
        mp.spawn(work, (queue,), nprocs=3)
        queue and [queue.get() for _ in range(3)]
"""


@pytest.mark.slow
def test_spawn_starts_one_worker_unless_its_parent_may_wait_for_all(job):
    one, every = job(dedent(SPAWNS), "rank=1"), job(dedent(SPAWNS), "workload.args=queue")
    assert (one["status"], one["rank"], one["peak_live_bytes"]) == ("ok", 1, 13_001 * MIB)
    assert (every["status"], every["rank"], every["peak_live_bytes"]) == ("ok", 2, 13_002 * MIB)
    assert "doubts" not in one and "doubts" not in every


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "program", "status", "words"),
    [
        ("rank=8 -- torchrun --nproc_per_node=8", "", "failed", "rank=8 is outside"),
        ("rank=1 -- python", "torch.ones(1, device=0)", "failed", "rank=1 is outside"),
        ("-- python", "torch.ones(1, device=0).to(1)", "unsupported", "device.count=2"),
        ("-- python", "torch.nn.DataParallel(torch.nn.ReLU(), [0, 1])", "unsupported", "device.count=2"),
        ("-- python", "torch.distributed.TCPStore('127.0.0.1', 0, 2, True).get('x')", "unsupported", "another rank"),
    ],
)
def test_what_cannot_run_is_named(tmp_path, trials, line, program, status, words):
    (tmp_path / "job.py").write_text(f"import torch\n{program}\n")
    (result,) = trials(f"{line} job.py")
    assert (result["status"], words in result["reason"]) == (status, True), result["reason"]


@pytest.mark.parametrize(("cards", "is_doubted"), [("01", False), ("00", True)])
def test_real_ranks_are_added_up_only_if_they_share_a_card(tmp_path, job, cards, is_doubted):
    spec = replace(job.spec(""), device=replace(virtual_card("rtx3090"), kind="cuda"))
    figures = [{"peak_live_bytes": (20 + rank) * GIB, "world_size": 2, "rank": rank} for rank in range(2)]
    reports = [
        ProcessReport(Capture(rank, "job.py", 1, 2, card, {card: (20 + rank) * GIB}), Run(FINISHED, figures[rank]))
        for rank, card in enumerate(cards)
    ]
    Layer(tmp_path).create([], guards_files=False, guards_network=False)
    (tmp_path / "trial.log").touch()
    result = conclude(spec, [run_of_job(JobExit(0, reports, 9, [], []), spec, tmp_path, {})]).to_result()
    assert (result["rank"], result["peak_live_bytes"], "doubts" in result) == (1, 21 * GIB, is_doubted)


@pytest.mark.slow
def test_on_real_cards_every_rank_runs_and_the_fullest_is_reported(tmp_path, plan_of):
    (tmp_path / "job.py").write_text(
        "import os, torch\ntorch.distributed.init_process_group('gloo')\ncard = int(os.environ['LOCAL_RANK'])\n"
        "torch.cuda.set_device(card)\nkept = torch.empty((13 + card) << 30, dtype=torch.uint8, device='cuda')\n"
        "torch.distributed.barrier()\n"
    )
    launch = "torchrun --nproc_per_node=2 --rdzv_backend=c10d --rdzv_endpoint=127.0.0.1:0 --local_addr=127.0.0.1"
    spec = plan_of(f"allocator=arena -- {launch} job.py").trials[0].spec
    mock = {"PYTHONPATH": str(HERE / "scripts/mock_card"), "MOCK_CARDS": "4", "GLOO_SOCKET_IFNAME": "lo"}
    result = TrialProcess(replace(spec, device=replace(spec.device, kind="cuda")), tmp_path / "trial", mock).wait()
    assert (result["status"], result["world_size"], result["rank"]) == ("ok", 2, 1), result.get("reason")
    assert (result["peak_live_bytes"], result.get("doubts")) == (14 * GIB, None)


@pytest.mark.slow
def test_a_real_card_that_passed_the_budget_before_it_had_a_cap_is_a_doubt(tmp_path, plan_of):
    (tmp_path / "job.py").write_text("import torch\nkept = torch.empty(1, device=0), torch.empty(1 << 30, device=2)")
    spec = plan_of("budget=2GiB trace=false -- python job.py").trials[0].spec
    mock = {"PYTHONPATH": str(HERE / "scripts/mock_card"), "MOCK_CARDS": "4"}
    result = TrialProcess(replace(spec, device=replace(spec.device, kind="cuda")), tmp_path / "trial", mock).wait()
    assert (result["card_peaks"], result["doubt_codes"]) == ({"0": 4, "2": 4 * GIB}, ["late_cap"])


def test_a_command_gets_every_real_card_and_runs_alone(plan_of, monkeypatch):
    (trial,) = plan_of("-- true").trials
    card = replace(trial.spec.device, kind="cuda")
    monkeypatch.setattr(local.discover, "real_gpus", lambda: [card] * 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    trials = [replace(trial, spec=replace(trial.spec, device=card))] * 2
    assert local.worker_environments(trials, None) == [{"CUDA_VISIBLE_DEVICES": "3,5"}]


def test_no_nccl_call_that_needs_a_card_reaches_the_real_library():
    header = Path(find_spec("nvidia.nccl").submodule_search_locations[0], "include/nccl.h").read_text()
    declared = set(re.findall(r"^ncclResult_t +(nccl(?!Param|GetVersion)\w+)", header, re.MULTILINE))
    torch_library = Path(find_spec("torch").origin).parent / "lib/libtorch_cuda.so"
    imported = subprocess.check_output(["nm", "-D", "--undefined-only", torch_library], text=True)
    called = set(re.findall(r" (nccl(?!GetVersion|GetErrorString|GetLastError)\w+)", imported))
    exported = subprocess.check_output(
        ["nm", "-D", "--defined-only", library_path("virtual_gpu_13")], text=True
    ).split()
    assert len(declared) > 30 and len(called) > 20
    assert (declared | called) - set(exported) == set()


def test_nvml_describes_the_virtual_card():
    program = """
        from ctypes import CDLL, byref, c_int, c_ulonglong, c_void_p, create_string_buffer
        from alloclab.devices.presets import virtual_card
        from alloclab.devices.virtual import VirtualGPU
        VirtualGPU(virtual_card("h100_80gb"))
        nvml, card, name = CDLL("libnvidia-ml.so.1"), c_void_p(), create_string_buffer(96)
        major, minor, memory = c_int(), c_int(), (c_ulonglong * 3)()
        nvml.nvmlDeviceGetHandleByIndex_v2(0, byref(card))
        nvml.nvmlDeviceGetName(card, name, 96)
        nvml.nvmlDeviceGetCudaComputeCapability(card, byref(major), byref(minor))
        nvml.nvmlDeviceGetMemoryInfo(card, memory)
        print(name.value.decode(), major.value, minor.value, memory[0], memory[2])
    """
    card, said = virtual_card("h100_80gb"), subprocess.check_output([sys.executable, "-c", dedent(program)], text=True)
    assert said == f"virtual {card.name} 9 0 {card.total_bytes} {card.context_bytes}\n"


@pytest.mark.parametrize(("backend", "real_gib"), [("nccl", 1.56), ("nccl2", 5.16)])
def test_a_barrier_holds_what_it_did_on_eight_h200s(tmp_path, trials, monkeypatch, backend, real_gib):
    """The figures are those of Stas Bekman's ML Engineering. A rank that has not trained has the smaller context."""
    monkeypatch.setenv("TORCH_DIST_USE_NCCL2", "0")
    if backend == "nccl" and release_of(torch_build()[0]) >= (2, 16):
        pytest.skip("this release has only nccl2")
    (tmp_path / "job.py").write_text(
        "import torch, torch.distributed as dist\ntorch.ones(1, device=0)\n"
        f"dist.init_process_group({backend!r}, device_id=torch.device(0))\ndist.barrier()"
    )
    (result,) = trials("device=h200 device.context=690MiB rank=0 -- torchrun --nproc_per_node=8 job.py")
    assert result["status"] == "ok", (result["folder"] / "trial.log").read_text()
    assert result["outside_allocator_bytes"] == pytest.approx(real_gib * GIB, rel=0.01)
