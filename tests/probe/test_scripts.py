"""Other people's programs: as trials, and with an allocator installed as a library."""

import subprocess
import sys

import pytest
import tiny
from command_line import ALLOCATORS, ROOT, environment
from sizes import sized

from alloclab.devices.presets import virtual_cards
from alloclab.devices.units import GIB, MIB
from alloclab.experiments.reports.recommendations import recommend
from alloclab.experiments.reports.sweep_data import Row
from alloclab.traces.format import Kind, Trace

TWO_ALLOCATORS = "allocator=caching,rmm"


@pytest.fixture
def run_script(trials):
    return lambda path, line, *more: trials(f"-m workload=script {line}", f"workload.path={ROOT / path}", *more)


def log_of(result):
    return (result["folder"] / "trial.log").read_text()


@pytest.mark.slow
def test_gpt2_trains(run_script):
    results = run_script(
        "examples/train_gpt2.py", f"{sized(TWO_ALLOCATORS, ALLOCATORS)} min_budget=false", "workload.args=--steps 2"
    )
    assert len({result["peak_live_bytes"] for result in results}) == 1
    for result in results:
        assert result["peak_live_bytes"] > 16 * 124e6  # weights, gradients and two moments
        assert "step 1: loss" in log_of(result)
        assert "doubts" not in result
        assert "train_gpt2.py" in result["inexact"][0]
    (lean,) = run_script("examples/train_gpt2.py", "allocator=planned", "workload.args=[--checkpointing]")
    assert lean["peak_live_bytes"] < results[0]["peak_live_bytes"] - GIB
    assert lean["plan_hit_rate"] == 1


@pytest.mark.slow
def test_an_8b_model_generates(run_script):
    results = run_script("examples/generate_8b.py", f"{sized(TWO_ALLOCATORS, ALLOCATORS)} min_budget=false")
    assert len({result["peak_live_bytes"] for result in results}) == 1
    assert all("8 new tokens, peak 15." in log_of(result) and "doubts" not in result for result in results)


@pytest.mark.slow
def test_convolutions_statistics_snapshots_and_checkpoints(tmp_path, run_script):
    (tmp_path / "model.pt").write_text("three days of training")
    arguments = "workload.args=--benchmark 'a, b' $HOME;"
    results = run_script("tests/scripts/many_habits.py", "allocator=caching,arena min_budget=false", arguments)
    assert results[0]["peak_live_bytes"] == results[1]["peak_live_bytes"]
    for result in results:
        assert "['--benchmark', 'a, b', '$HOME;']" in log_of(result)
        assert result["peak_live_bytes"] > 512 * MIB  # though the script reset its peak
        assert not any("cuDNN's workspaces" in reason for reason in result.get("inexact", []))
        assert len(Trace.load(result["folder"] / "trace.zip").where(Kind.EMPTY_CACHE)) >= 1
    assert (tmp_path / "model.pt").read_text() == "three days of training"
    assert (results[0]["folder"] / "held-back/own.pickle").exists()


@pytest.mark.slow
def test_each_verdict_names_the_scripts_line(tmp_path, run_script):
    (tmp_path / "hog.py").write_text(
        "import sys, torch\nkept = torch.empty(2 << 30, dtype=torch.uint8, device='cuda')\n"
        "torch.empty(int(sys.argv[1]) << 30, dtype=torch.uint8, device='cuda')\n"
    )
    results = run_script(tmp_path / "hog.py", "allocator=rmm budget=4GiB min_budget=true workload.args='3','30'")
    assert [result["oom"]["verdict"] for result in results] == ["budget", "capacity"]
    assert [result["min_budget_bytes"] for result in results] == [5 * GIB, 32 * GIB]
    assert "hog.py:2" in results[0]["oom"]["holders"][0]["line"]
    assert "hog.py:3" in results[0]["oom"]["requested_at"]


@pytest.mark.parametrize(("allocator", "reason"), [("arena", "CuPy needs a real GPU"), ("async", "inside the driver")])
def test_what_cannot_work_is_refused_before_the_script_loads(tmp_path, run_script, allocator, reason):
    (tmp_path / "job.py").write_text("open('ran', 'w')\nimport cupy\n")
    (result,) = run_script(tmp_path / "job.py", f"allocator={allocator}")
    assert (result["status"], (tmp_path / "ran").exists()) == ("unsupported", False)
    assert reason in result["reason"]


@pytest.mark.slow
def test_a_third_party_backend_is_one_class_and_one_yaml(tmp_path, small_log, trials, monkeypatch):
    example = ROOT / "examples/bump_allocator"
    monkeypatch.syspath_prepend(example)
    (tmp_path / "job.py").write_text("import torch\nx = torch.ones(1000, 1000, device='cuda')\nx @ x\n")
    line = f"-m --config-dir={example}/conf allocator=bump allocator.alignment=512"
    for workload, path, live in (("script", "job.py", 8_000_000), ("snapshot", small_log, 120 * MIB)):
        (result,) = trials(line, f"workload={workload}", f"workload.path={path}", PYTHONPATH=str(example))
        assert (result["status"], result["allocator"]) == ("ok", "bump")
        assert live <= result["peak_live_bytes"] < live + 10 * MIB
    assert result["min_budget_bytes"] == 140 * MIB  # it cannot reuse the first block


def test_two_lines_install_an_allocator_without_hydra_or_mlflow(tmp_path):
    program = (
        "from alloclab.allocators import install\n"
        "allocator = install('rmm', budget='2GiB', device='rtx3090', initial_fraction=0.5)\n"
        "import sys, torch\nx = torch.empty(1000, device='cuda')\n"
        "print(allocator.stats().live_bytes, torch.cuda.memory_reserved() >> 20,\n"
        "{'hydra', 'mlflow'} & set(sys.modules))\n"
    )
    done = subprocess.run([sys.executable, "-c", program], env=environment(tmp_path), capture_output=True, text=True)
    assert done.stdout == "4000 838 set()\n", done.stderr


@pytest.mark.parametrize("only_ada", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_training_step_runs_on_every_card(job, only_ada):
    program = """
import torch
net = torch.nn.Sequential(torch.nn.Embedding(9000, 256), torch.nn.TransformerEncoderLayer(256, 4)).cuda()
optimizer = torch.optim.AdamW(net.parameters())
with torch.autocast("cuda"):
    out = net(torch.randperm(8192, device="cuda").view(512, 16))
out.flatten().sort().values.cumsum(0).mean().backward()
optimizer.step()
"""
    cards = virtual_cards()
    names = [name for name, card in cards.items() if not only_ada or card.capability == (8, 9)]
    results = job.sweep(program, f"jobs=2 device={','.join(names)}")
    assert [result.get("reason") for result in results] == [None] * len(names)
    assert len(cards) == 13 and all(result["steps"] == 1 for result in results)


@pytest.mark.parametrize("shift", ["0", "size // 2"])
def test_a_backend_that_overlaps_live_tensors_fails(tmp_path, small_log, trials, monkeypatch, shift):
    example = ROOT / "examples/bump_allocator"
    name = f"overlapping_{len(shift)}"
    source = (example / "bump.py").read_text().replace("stack.append(end)", f"stack.append(stack[-1] + {shift})")
    (tmp_path / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "job.py").write_text("import torch\nkept = [torch.empty(1 << 20, device=0) for _ in range(3)]")
    line = f"--config-dir={example}/conf allocator=bump allocator.backend={name}.Bump trace=false"
    for workload, path in (("script", "job.py"), ("snapshot", small_log)):
        (result,) = trials(line, f"workload={workload}", f"workload.path={path}", PYTHONPATH=str(tmp_path))
        assert (result["status"], result["reason"][:22]) == ("failed", "overlap: bump answered")


FOLLOWS_ITS_BLOCKS = """
from bump import Bump

class Follows(Bump):
    takes_whole_cap = False

    def reserved_bytes(self):
        return 2 * self._wrapper_stats().live_bytes
"""


def test_the_peak_of_a_backend_whose_reserved_memory_falls_is_not_missed(tmp_path, trials, monkeypatch):
    example = ROOT / "examples/bump_allocator"
    (tmp_path / "follows.py").write_text(FOLLOWS_ITS_BLOCKS)
    (tmp_path / "job.py").write_text("import torch\ntorch.empty(8 << 20, dtype=torch.uint8, device=0)")
    for folder in (tmp_path, example):
        monkeypatch.syspath_prepend(folder)
    line = f"--config-dir={example}/conf allocator=bump allocator.backend=follows.Follows utilization=0.9"
    (result,) = trials(f"{line} -- python job.py", PYTHONPATH=f"{tmp_path}:{example}")
    assert (result["peak_live_bytes"], result["peak_reserved_bytes"]) == (8 * MIB, 16 * MIB)


def test_a_pool_leaves_room_for_the_context_to_grow(job):
    pool, remap = job.sweep(
        "import torch\ntorch.ones(1, device=0)", "device=rtx5090 allocator=arena,remap min_budget=false"
    )
    assert remap["cap_bytes"] - pool["cap_bytes"] == 256 * MIB
    assert pool["device_bytes"] - pool["cap_bytes"] > 672 * MIB + 170 * MIB  # the most that jobs were seen to hold


def test_a_garbage_collection_threshold_is_recommended_with_its_fraction(job):
    (result,) = job.sweep(
        "import torch\ntorch.ones(1, device=0)", "budget=12GiB allocator.garbage_collection_threshold=0.6"
    )
    best = recommend("", [Row("a", result["params"], [], result["folder"], result)])
    assert best.to_paste.splitlines() == [
        "export PYTORCH_CUDA_ALLOC_CONF=garbage_collection_threshold:0.6",
        "torch.cuda.set_per_process_memory_fraction(0.4937)  # the threshold needs it",
    ]
    assert 0 <= result["cap_bytes"] - 0.4937 * result["device_bytes"] < 3 * MIB


@pytest.mark.slow
def test_our_runtimes_experts_in_a_script_are_tried_with_uneven_routing(job):
    config = tiny.config_of("qwen3_moe", moe_intermediate_size=16384, num_experts=16, num_experts_per_tok=1)
    program = f"""
from alloclab.runtime import Engine, Settings, load_model
Engine(load_model({config!r}), Settings(), 4100).prefill([1] * 4096)
"""
    result = job(program, "budget=800MiB")  # one expert may need 256 MiB, and less is spare
    assert result["status"] == "oom" or any("rout" in doubt for doubt in result.get("doubts", ()))


@pytest.mark.slow
def test_our_runtime_keeps_its_kernels_under_a_default_device(job):
    config = tiny.BASE | {"model_type": "llama", "hidden_size": 256, "num_attention_heads": 4, "head_dim": 64}
    program = f"""
import torch
from alloclab.runtime import Engine, Settings, load_model
torch.set_default_device("cuda")
model = load_model({config!r}, dtype=torch.bfloat16, weight_format="int8")
engine = Engine(model, Settings("layerwise", kv_format="k8v8"), 64)
engine.prefill([1] * 40), engine.generate(2), engine.decode(1)
assert not engine.uses_references and engine.graphs
"""
    result = job(program)
    assert result["status"] == "ok", result["reason"]
