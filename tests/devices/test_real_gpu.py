"""What only a card can do: on one where there is one, and against mocks and the installed packages elsewhere."""

import ast
import ctypes
import importlib.util
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from command_line import ROOT

from alloclab.allocators.rmm_pool import torch_plugin_path
from alloclab.devices.presets import preset, virtual_card
from alloclab.devices.units import GIB, MIB
from alloclab.traces.format import Trace
from alloclab.trials.records.options import JobOptions
from alloclab.trials.records.spec import AllocatorSpec, TrialSpec
from alloclab.trials.trial_process import TrialProcess
from tools.card_check import gpu_check
from tools.card_check.specs import spec_of

TORCH_ONLY = "import torch\nx = torch.empty(1 << 30, dtype=torch.uint8, device='cuda')\n"
TOO_MUCH = "torch.empty(3 << 30, dtype=torch.uint8, device='cuda')\n"
WITH_CUPY = (
    TORCH_ONLY + "import cupy\ncupy.cuda.alloc(1 << 20)\ny = cupy.cuda.alloc(2 << 30)\ncupy.cuda.alloc(1 << 30)\n"
)


def on_mock_card(folder, allocator, program, library=""):
    (folder / "job.py").write_text(program)
    options = JobOptions(str(folder / "job.py"), cwd=str(folder), cupy="cupy" in program)
    device = replace(virtual_card("rtx3090"), kind="cuda")
    chosen = AllocatorSpec(allocator, preset("allocator", allocator)["backend"], {})
    spec = TrialSpec(device, chosen, 4 * GIB, "script", options, rerun_uncapped=False)
    mock = {"PYTHONPATH": str(ROOT / "tests/scripts/mock_card"), "MOCK_LIBRARY": str(library)}
    return TrialProcess(spec, folder, mock).wait()


@pytest.mark.slow
def test_cupy_shares_the_cap_and_the_trace(tmp_path):
    result = on_mock_card(tmp_path, "arena", WITH_CUPY)
    assert (result["status"], result["oom"]["verdict"], result["oom"]["live_bytes"]) == ("oom", "budget", 3 * GIB)
    assert result["cap_bytes"] == 4 * GIB - 372 * MIB  # the preset's context, in whole pages
    assert Trace.load(tmp_path / "trace.zip").events["bytes"][:4].tolist() == [GIB, MIB, MIB, 2 * GIB]
    assert "job.py:5" in result["oom"]["holders"][0]["line"]
    assert "CuPy cannot draw from caching" in on_mock_card(tmp_path, "caching", WITH_CUPY)["reason"]


def test_the_async_backend_over_a_mock_pool(tmp_path):
    library = tmp_path / "mock_pool.so"
    subprocess.run(["c++", "-shared", "-fPIC", ROOT / "tests/native/mock_pool.cpp", "-o", library], check=True)
    result = on_mock_card(tmp_path, "async", TORCH_ONLY + TOO_MUCH, library)
    assert (result["status"], result["allocator"], result["peak_live_bytes"]) == ("oom", "async", GIB)
    assert result["oom"]["verdict"] == "budget"


def test_our_calls_match_the_installed_rmm():
    package = Path(importlib.util.find_spec("rmm").origin).parent
    stubs = ast.parse((package / "pylibrmm/memory_resource/_memory_resource.pyi").read_text())
    named = {node.name: node for node in stubs.body if hasattr(node, "name")}
    methods = {node.name: node for node in named["PoolMemoryResource"].body if hasattr(node, "name")}
    assert [each.arg for each in methods["__init__"].args.args][2:] == ["initial_pool_size", "maximum_pool_size"]
    assert {"pool_size", "CudaMemoryResource", "set_current_device_resource"} <= methods.keys() | named.keys()
    source = torch_plugin_path().with_suffix(".cpp").read_text()
    assert "void* allocate(std::size_t size, int device, cudaStream_t stream)" in source
    assert "void deallocate(void* ptr, std::size_t size, int device, cudaStream_t stream)" in source
    importlib.import_module("rmm.mr")
    assert ctypes.CDLL(str(torch_plugin_path())).allocate


@pytest.mark.slow
def test_gpu_check_compares_without_hydra_or_mlflow(tmp_path):
    card = {"status": "ok", "peak_live_bytes": 9 * MIB}
    table = gpu_check.table_of([("arena", card, card | {"peak_live_bytes": 12 * MIB})])
    assert next(iter(table.columns[2].cells)).endswith("(+3.0)")
    program = "import sys, tools.card_check.gpu_check, alloclab.experiments.trial; print(*sys.modules)"
    imported = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"hydra", "omegaconf", "mlflow", "torch"} & set(imported)


@pytest.mark.parametrize("name", ["planned-layerwise", "caching-transformers", "arena-whole_card"])
def test_gpu_checks_trials_are_those_that_the_command_line_gives(plan_of, tmp_path, name):
    settings = gpu_check.TRIALS[name] | {"device": "rtx3090"}
    (trial,) = plan_of("rerun_uncapped=false", *(f"{key}={value}" for key, value in settings.items())).trials
    assert spec_of(settings, tmp_path) == trial.spec


@pytest.mark.gpu
@pytest.mark.parametrize("allocator", ["rmm", "arena"])
def test_torch_and_cupy_compute_in_one_pool(allocator):
    program = (
        f"from alloclab.allocators import install\npool = install('{allocator}', budget='3GiB', cupy=True)\n"
        "import cupy, torch\nx, y = torch.ones(1 << 20, device='cuda'), cupy.ones(1 << 20, 'float32')\n"
        "assert pool.stats().live_bytes == 8 << 20\nassert float(cupy.from_dlpack(x) @ y) == 1 << 20\n"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.gpu
def test_the_async_backend_runs_the_runtime(tmp_path):
    spec = spec_of(gpu_check.GENERATION | {"allocator": "async"}, tmp_path)
    result = TrialProcess(spec, tmp_path).wait()
    assert (result["status"], result["allocator"]) == ("ok", "async")
    assert result["peak_live_bytes"] > result["weight_bytes"]


def test_a_pool_in_a_rank_leaves_room_for_nccl(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("TORCH_DIST_USE_NCCL2", "1")
    alone = 4 * GIB - 372 * MIB
    assert on_mock_card(tmp_path, "caching", TORCH_ONLY)["cap_bytes"] == alone
    assert alone - on_mock_card(tmp_path, "arena", TORCH_ONLY)["cap_bytes"] == (110 + 123 + 48 + 66 - 1) * MIB
