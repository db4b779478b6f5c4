"""One process on several cards, and ranks on each other's."""

import json

import pytest
from command_line import ROOT

from alloclab.devices.presets import virtual_card
from alloclab.devices.units import GIB, MIB
from alloclab.trials.errors import BadInput

slow = pytest.mark.slow
HOLD = "import os, torch\ndef hold(mib, card): return torch.empty(mib << 20, dtype=torch.uint8, device=card)\n"
LLAMA_70B = json.loads((ROOT / "examples/serving/llama8b/config.json").read_text()) | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_hidden_layers": 80,
}
# The first map is the one that transformers hands to Accelerate. The second is Accelerate's own.
MAPS = """
import gc, json, torch, transformers
from accelerate import infer_auto_device_map, init_empty_weights
from accelerate.utils import compute_module_sizes, get_balanced_memory

with init_empty_weights():
    empty = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained("model"))
sizes, found = compute_module_sizes(empty, dtype=torch.bfloat16), []
whole = {"no_split_module_classes": ["LlamaDecoderLayer"], "dtype": torch.bfloat16}
for asked in ("auto", infer_auto_device_map(empty, get_balanced_memory(empty, **whole), **whole)):
    model = transformers.AutoModelForCausalLM.from_pretrained("model", dtype="auto", device_map=asked)
    places = model.hf_device_map if asked == "auto" else asked
    mapped = [sum(sizes[name] for name in places if places[name] == card) for card in range(4)]
    found.append([mapped, [torch.cuda.memory_allocated(card) for card in range(4)]])
    del model
    gc.collect(), torch.cuda.empty_cache()
print("found", json.dumps(found))
"""


@slow
def test_each_card_gets_the_weights_of_accelerates_map(job, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(LLAMA_70B))
    result = job(MAPS, "device=a100_40gb device.count=4")
    found = json.loads((result["folder"] / "trial.log").read_text().rpartition("found")[2])
    for mapped, held in found:
        assert sum(mapped) == pytest.approx(2 * 70.55e9, rel=1e-3) and min(mapped) > 25 * GIB
        assert held == pytest.approx(mapped, abs=4096)  # RoPE's table is in float32
    highest = [max(each) for each in zip(*(mapped for mapped, _ in found), strict=True)]
    assert list(result["card_peaks"].values()) == pytest.approx(highest, abs=4096) and "doubts" not in result


@slow
def test_the_fullest_card_is_that_with_least_room(job):
    program = f"{HOLD}torch.cuda.set_per_process_memory_fraction(0.25, 1)\nkept = hold(6000, 0), hold(2900, 1)"
    result = job(program, "device=rtx3060 device.count=2")
    assert (result["status"], result["card"], result["peak_live_bytes"]) == ("ok", 1, 2900 * MIB)


@slow
@pytest.mark.parametrize("allocator", ["caching", "remap"])
def test_the_card_that_runs_out_is_shown_though_another_holds_more(job, allocator):
    program = f"{HOLD}first = hold(9000, 0)\nsecond = first[: 5000 << 20].to(1)\nmore = hold(7000, 1)"
    result = job(program, f"device=rtx3060 device.count=2 allocator={allocator} rerun_uncapped=false")
    assert (result["status"], result["card"], result["card_peaks"]) == ("oom", 1, {"0": 9000 * MIB, "1": 5000 * MIB})
    assert (result["oom"]["verdict"], result["oom"]["live_bytes"]) == ("capacity", 5000 * MIB)
    assert "job.py:4" in result["oom"]["holders"][0]["line"]


@slow
def test_growth_on_a_card_that_is_not_the_fullest_is_no_plain_fit(tmp_path, trials):
    loop = """
model, large, kept = torch.nn.Linear(8, 8).cuda(), hold(9000, 0), []
optimizer = torch.optim.SGD(model.parameters())
for step in range(20_000):
    model(torch.ones(8, device=0)).sum().backward()
    optimizer.step()
    kept.append(hold(1, 1))
"""
    (tmp_path / "job.py").write_text(HOLD + loop)
    (result,) = trials("device=rtx3060 device.count=2 rerun_uncapped=false -- python job.py")
    assert result["status"] == "oom" or result["doubt_codes"] == ["growth"]


@slow
def test_data_parallel_splits_its_batch_and_its_cards_work_at_once(tmp_path, trials):
    (tmp_path / "job.py").write_text("""
import torch
model = torch.nn.DataParallel(torch.nn.Sequential(*[torch.nn.Linear(2048, 2048) for _ in range(16)]).cuda())
optimizer = torch.optim.SGD(model.parameters())
for step in range(3):
    model(torch.randn(32768, 2048, device="cuda")).sum().backward()
    optimizer.step()
""")
    one, four = trials("-m device=a100_80gb device.count=1,4 device.price=1 -- python job.py")
    activation_bytes = 16 * 32768 * 2048 * 4
    assert "card_peaks" not in one and one["peak_live_bytes"] > activation_bytes
    assert activation_bytes / 4 < four["card_peaks"]["3"] < four["card_peaks"]["0"] < 0.6 * activation_bytes
    assert one["est_step_s"] / 4 < four["est_step_s"] < one["est_step_s"] / 3
    assert one["samples_per_step"] == four["samples_per_step"] == 32768
    assert four["est_cost"] == pytest.approx(4 * four["est_total_s"] / 3600)


@slow
@pytest.mark.parametrize("card", [0, 2])
def test_tensors_that_every_rank_puts_on_one_card_are_counted(tmp_path, trials, card):
    program = (
        f"{HOLD}torch.cuda.set_device(rank := int(os.environ['RANK']))\nboth = hold(3000, {card}), hold(100, rank)"
    )
    (tmp_path / "job.py").write_text(program)
    (result,) = trials("device=rtx3060 rerun_uncapped=false -- torchrun --nproc_per_node=4 job.py")
    assert (result["status"], result["rank"], result["oom"]["verdict"]) == ("oom", 0, "others")
    held_bytes = 3 * (3000 * MIB + virtual_card("rtx3060").context_bytes)
    assert result["other_contexts_bytes"] == result["oom"]["others_bytes"] == held_bytes < 11 * GIB


@slow
@pytest.mark.parametrize(("count", "doubts"), [(2, ["more_cards"]), (3, None)])
def test_a_script_that_lists_more_cards_than_the_count_is_no_plain_fit(job, count, doubts):
    listing = "os.environ['CUDA_VISIBLE_DEVICES'] = '0,1,2'"
    program = f"{HOLD}{listing}\nheld = [hold(100, card) for card in range(torch.cuda.device_count())]"
    result = job(program, f"device=rtx3060 device.count={count}")
    assert (result["status"], result.get("doubt_codes")) == ("ok", doubts)


@pytest.mark.parametrize("line", ["device.count=0 -- python", "device.count=17 -- python", "device.count=2"])
def test_a_count_that_cannot_be_is_refused(plan_of, line):
    with pytest.raises(BadInput, match=r"device\.count"):
        plan_of(f"device=rtx3060 {line}")
