"""With shapes only, a job needs no weights: not from the hub, not on disk, and not in host RAM."""

import json

import pytest
from command_line import ROOT
from tiny import BASE

from alloclab.devices.units import MIB


def facts_of(result):
    log = (result["folder"] / "trial.log").read_text()
    assert result["status"] == "ok", log
    return json.loads(log.partition("FACTS ")[2].partition("\n")[0])


def script(name):
    return (ROOT / "tests/scripts" / name).read_text()


@pytest.mark.slow
def test_a_model_built_on_the_host_takes_no_ram_until_the_host_uses_it(job):
    facts = facts_of(job(script("host_models.py")))
    assert facts["model_bytes"] > 2500 * MIB
    assert facts["host_bytes"] < 64 * MIB
    assert facts["card_bytes"] == pytest.approx(1.5 * facts["model_bytes"], abs=4096)
    assert facts["scaled"] == pytest.approx([20, 30], abs=0.01)
    assert facts["twin_is_as_it_was"] and facts["twins_agree"]
    assert facts["drawn_std"] == pytest.approx(0.25, abs=0.01)
    assert 0.49 < facts["cut_most"] <= 0.5
    assert facts["rows"][0] == 0 and facts["rows"][1] > 300
    assert all(2 <= value <= 3 for value in facts["read_directly"])
    assert facts["data"] == pytest.approx([7, 1, 1, 0.5], abs=0.02)


@pytest.mark.parametrize(
    "groups",
    ["plain", pytest.param("quantized", marks=pytest.mark.slow)],
)
def test_a_config_alone_gives_the_memory_of_real_loading(job, groups):
    # One loading thread, so that tensors reach the card in the same order each time.
    program = 'import os\nos.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"\n' + script("load_checkpoints.py")
    result = job(program, f"workload.args=[{groups}]")
    facts = facts_of(result)
    assert facts
    for case, (real, *others) in facts.items():
        assert real[0] > MIB and others == [real] * len(others), case
    assert any("_bare" in note and "were not downloaded" in note for note in result["notes"])
    assert not any("CPU computed" in reason for reason in result["inexact"])


@pytest.mark.slow
@pytest.mark.parametrize(("budget", "status", "codes"), [("8GiB", "ok", None), ("1GiB", "oom", ["assumed_dtype"])])
def test_float32_for_an_unknown_dtype_is_a_doubt_only_where_it_does_not_fit(job, tmp_path, budget, status, codes):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text('{"model_type": "llama", "num_hidden_layers": 1}')
    program = """
import subprocess, sys
load = "import transformers; transformers.AutoModelForCausalLM.from_pretrained('model').cuda()"
for process in range(2):
    subprocess.run([sys.executable, "-c", load], check=True)
"""
    result = job(program, f"budget={budget} rerun_uncapped=false")
    assert (result["status"], result.get("doubt_codes")) == (status, codes)
    assert sum("float32 was taken" in each for each in result["inexact"]) == (1 if status == "ok" else 0)


@pytest.mark.slow
def test_no_weights_come_from_the_hub_or_land_in_its_cache(job, tmp_path):
    result = job("""
from transformers import AutoModelForCausalLM
import torch
model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", cache_dir="hub")
assert model(torch.tensor([[1, 2]])).logits.isfinite().all()
model.cuda()
""")
    assert result["status"] == "ok"
    assert result["peak_live_bytes"] == pytest.approx(2 * 134_515_008, rel=0.01)  # its lm_head is its embedding
    assert any("CPU computed" in reason and "job.py:5" in reason for reason in result["inexact"])
    landed = [path for path in (tmp_path / "hub").rglob("*") if path.is_file()]
    assert "config.json" in {path.name for path in landed}
    assert not [path for path in landed if "safetensors" in path.name or path.stat().st_size > MIB]


@pytest.mark.slow
def test_a_model_that_device_map_leaves_on_the_host_is_no_plain_fit(job, tmp_path):
    (tmp_path / "model").mkdir()
    large = {"hidden_size": 8192, "intermediate_size": 1 << 17, "num_hidden_layers": 40, "dtype": "bfloat16"}
    (tmp_path / "model/config.json").write_text(json.dumps(BASE | large))  # 240 GiB: past the host's RAM too
    result = job(
        "from transformers import LlamaForCausalLM as Llama\nLlama.from_pretrained('model', device_map='auto')\n"
        "Llama.from_pretrained('model', device_map='auto', max_memory={0: '8GiB', 'cpu': '900GiB'})"
    )
    assert result["status"] == "ok"
    assert "found no room on the card" in result["doubts"][0]
    assert result["doubt_codes"] == ["offloaded_model"] and any("max_memory asks" in each for each in result["notes"])
    assert result["peak_host_bytes"] < 2000 * MIB


@pytest.mark.slow
def test_paged_state_is_reported_apart(job):
    result = job("""
import json, torch, bitsandbytes as bnb
held = {}
for kind in (bnb.optim.AdamW8bit, bnb.optim.PagedAdamW8bit):
    weight = torch.nn.Parameter(torch.empty(1 << 26, device="cuda"))
    weight.grad = torch.empty_like(weight)
    optimizer = kind([weight])
    optimizer.step()
    held[kind.__name__] = torch.cuda.memory_allocated()
    del weight, optimizer
print("FACTS", json.dumps(held))
""")
    held = facts_of(result)
    assert result["managed_bytes"] == 128 * MIB  # two moments of a byte each
    assert held["AdamW8bit"] - held["PagedAdamW8bit"] == pytest.approx(128 * MIB, abs=8192)
    assert any("128 MiB of managed memory" in note for note in result["notes"])
