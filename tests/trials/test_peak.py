"""What holds a trial's peak, whether memory grows, and what cures an OOM."""

import re

import pytest
from command_line import ROOT

from alloclab.devices.units import MIB
from alloclab.experiments.reports.terminal import summary_rows

TRAINS = """
import torch
model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(4))).cuda()
model[0].requires_grad_(False)
model.register_buffer("table", torch.empty(1 << 18, device="cuda"))
optimizer = torch.optim.Adam(model.parameters())
history = []
while True:
    for _ in range(2):
        hidden = model(torch.ones(8192, 1024, device="cuda"))
        hidden.cumsum(0).pow(3).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    history.append(hidden.detach())
"""


@pytest.mark.parametrize("allocator", ["caching", pytest.param("arena", marks=pytest.mark.slow)])
def test_a_training_loop_is_stopped_and_its_peak_and_growth_are_explained(job, allocator):
    result = job(TRAINS, f"steps=4 allocator={allocator}")
    kinds = result["peak_by_kind"]
    assert (result["status"], result["steps"]) == ("ok", 4)
    assert (kinds["parameters"], kinds["gradients"], kinds["optimizer"]) == (16 * MIB, 12 * MIB, 24 * MIB)
    assert sum(kinds.values()) == result["peak_live_bytes"]
    assert any(each["line"].endswith("job.py:11 in <module> (backward)") for each in result["peak_holders"])
    assert result["doubt_codes"] == ["stopped_early", "growth"]
    doubt = result["doubts"][1]
    assert "grows by 32 MiB a step" in doubt
    assert "job.py:10" in doubt


@pytest.mark.slow
def test_gpt2s_kinds_equal_the_arithmetic_and_the_example_has_no_doubt(trials):
    (result,) = trials("-- python", ROOT / "examples/train_gpt2.py")
    kinds, parameters = result["peak_by_kind"], 124_439_808
    assert (kinds["parameters"], kinds["optimizer"]) == (4 * parameters, 8 * parameters)
    assert sum(kinds.values()) == result["peak_live_bytes"]
    assert "doubts" not in result


@pytest.mark.slow
def test_generation_has_weights_kv_and_activations_and_a_sweep_over_allocators_has_need(trials):
    results = trials(
        "-m model.config.num_hidden_layers=2 runtime=gpu_only tokens=1024 new_tokens=2 allocator=arena,rmm"
    )
    for result in results:
        kinds = result["peak_by_kind"]
        assert kinds["weights"] == pytest.approx(result["weight_bytes"], abs=MIB)
        assert kinds["kv"] == result["resident_kv_bytes"]
        assert sum(kinds.values()) == result["peak_live_bytes"]
        assert 1 <= result["need"] < 1.1


FRAGMENTS = """
import torch
def take(mib): return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
take(13_000)
kept = take(30)
take(13_000)
"""


@pytest.mark.slow
def test_the_cure_for_fragmentation_works_when_it_is_pasted(job, trials):
    result = job(FRAGMENTS)
    sentence, paste = result["remedy"].split("\n")
    assert sentence.startswith("expandable finishes it")
    assert ("", paste) in summary_rows(result)
    name, value = paste.removeprefix("export ").split("=")
    (cured,) = trials("workload=script workload.path=job.py", **{name: value})
    assert cured["status"] == "ok"


PAGES_HELD_IN_A_RANK = """
import torch
torch.distributed.init_process_group("nccl")
def take(mib): return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
kept = [take(4) for _ in range(500)][::5]
take(1500)
"""


@pytest.mark.slow
def test_a_cure_for_a_rank_is_its_own_command_under_exec(tmp_path, trials):
    (tmp_path / "job.py").write_text(PAGES_HELD_IN_A_RANK)
    (result,) = trials("device=rtx3060 device.memory=3GiB rank=0 -- torchrun --nproc_per_node=2 job.py")
    assert result["remedy"].startswith("remap finishes")
    assert re.search(r"\nalloclab exec allocator=remap -- \S*torchrun --nproc_per_node=2 job.py$", result["remedy"])


@pytest.mark.parametrize(
    ("allocator", "spare_mib"), [("arena", 4), pytest.param("expandable", 64, marks=pytest.mark.slow)]
)
def test_the_budget_of_a_cure_works(trials, allocator, spare_mib):
    line = f"model.config.num_hidden_layers=2 runtime=gpu_only tokens=1024 new_tokens=2 allocator={allocator}"
    (result,) = trials(f"{line} budget=2GiB")
    budget = result["remedy"].split("\n")[1]
    least_mib = int(budget.removeprefix("budget=").removesuffix("MiB"))
    cured, short = trials(f"-m {line} rerun_uncapped=false budget={least_mib}MiB,{least_mib - spare_mib}MiB")
    assert (cured["status"], short["status"]) == ("ok", "oom")


TWO_LAYERS = "model.config.num_hidden_layers=2"
PLAIN = "workload=transformers workload.mode=plain tokens=32768 utilization=1"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "cure", "dropped"),
    [
        (f"{TWO_LAYERS} runtime=gpu_only tokens=1024 utilization=0.1", "utilization=", ""),
        (f"{TWO_LAYERS} runtime=gpu_only tokens=16384 chunk_size=16384 device.memory=4GiB", "chunk_size=", ""),
        (PLAIN, "allocator=", "allocator.max_split_size_mb=4096"),
    ],
)
def test_a_cure_can_be_added_to_the_trials_own_command(trials, keys, cure, dropped):
    line = f"new_tokens=2 device=rtx3090 {keys}"
    (result,) = trials(f"{line} {dropped}")
    sentence, added = result["remedy"].split("\n")
    assert cure in added and (f"without {dropped.partition('=')[0]}," in sentence) == bool(dropped)
    (cured,) = trials(f"{line} {added}")
    assert cured["status"] == "ok"


def test_where_nothing_helps_the_cure_says_what_is_missing(trials):
    (result,) = trials("model.config.num_hidden_layers=2 runtime=gpu_only tokens=1024 new_tokens=2 device.memory=2GiB")
    assert "no allocator finishes" in result["remedy"]
    assert "largest kind of memory at its peak is weights, 2.77 GiB" in result["remedy"]


GPT2 = """
import sys, torch
from torch.distributed.fsdp import fully_shard
from transformers import GPT2Config, GPT2LMHeadModel
with torch.device("cuda"):
    model = GPT2LMHeadModel(GPT2Config(n_layer=2, vocab_size=4096, use_cache=False))
print("parameters", sum(each.numel() for each in model.parameters()))
if sys.argv[1] == "fsdp2":
    torch.distributed.init_process_group("nccl")
    for part in (*model.transformer.h, model):
        fully_shard(part)
else:
    model = torch.compile(model)
optimizer, ids = torch.optim.Adam(model.parameters()), torch.zeros(8, 1024, dtype=torch.long, device="cuda")
while True:
    for _ in range(2):  # so that the gradients are there at the peak
        model(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "ranks"), [("python job.py compiled", 1), ("torchrun --nproc_per_node=8 job.py fsdp2", 8)]
)
def test_the_kinds_of_a_compiled_or_sharded_gpt2_equal_the_arithmetic(tmp_path, trials, command, ranks):
    (tmp_path / "job.py").write_text(GPT2)
    (result,) = trials(f"-- {command}")
    count = int((result["folder"] / "trial.log").read_text().partition("parameters ")[2].split()[0])
    kinds, share = result["peak_by_kind"], 4 * count // ranks
    assert (kinds["parameters"], kinds["gradients"], kinds["optimizer"]) == (share, share, 2 * share)
    assert sum(kinds.values()) == result["peak_live_bytes"]
