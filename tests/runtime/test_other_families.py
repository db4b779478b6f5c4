"""Whole trials of models that run through transformers' own layers."""

import pytest
import tiny
from shapes import DEEPSEEK_V2_LITE, GPT_OSS_20B, QWEN3_5_9B, keys_for

from alloclab.devices.units import GIB
from alloclab.trials.errors import BadInput

pytestmark = pytest.mark.slow
QUICK = "chunk=1024 new_tokens=2 trace=false rerun_uncapped=false"


@pytest.mark.parametrize(
    ("config", "keys", "kv_bytes_a_token"),
    [
        (
            QWEN3_5_9B | {"text_config": QWEN3_5_9B["text_config"] | {"num_hidden_layers": 4}},
            "budget=6950MiB num_gpu_blocks=5",
            4096,
        ),
        (DEEPSEEK_V2_LITE | {"num_hidden_layers": 3}, "budget=2GiB runtime.offload_weights=true", 3 * 576 * 2),
        (GPT_OSS_20B | {"num_hidden_layers": 2}, "budget=2GiB runtime.offload_weights=true", 2048),
    ],
    ids=["linear", "latent", "sinks"],
)
def test_what_sizing_keeps_on_a_tight_card_fits(trials, tmp_path, config, keys, kv_bytes_a_token):
    (result,) = trials(f"{keys_for(config, tmp_path / 'model')} tokens=20000 {keys} {QUICK}")
    assert (result["status"], result.get("doubts")) == ("ok", None)
    assert (result["schedule"], result["layer_code"]) == ("streaming", "transformers")
    assert any("runtime=streaming was chosen" in note for note in result["notes"])
    assert result["host_pinned_bytes"] and result["h2d_bytes"]
    assert result["peak_live_bytes"] - result["weight_bytes"] - result["resident_kv_bytes"] < GIB / 2
    assert result["resident_kv_bytes"] <= 1.01 * 20000 * kv_bytes_a_token


def test_every_allocator_gets_the_same_work_and_real_numbers_give_transformers_tokens(trials, tmp_path):
    import torch

    theirs = tiny.save("qwen3_next", tmp_path / "m")
    expected = theirs.generate(torch.arange(1, 21)[None], max_new_tokens=3, do_sample=False)[0, 20:].tolist()
    job = "model=hf model.name=m dtype=float32 chunk=8 block_size=4 num_gpu_blocks=1 new_tokens=3 min_budget=false"
    prompt = " ".join(f"w{index}" for index in range(1, 21))
    results = trials(f"-m {job} runtime.num_gpu_experts=1 allocator=caching,rmm,planned", f"prompt={prompt}")
    assert [result["token_ids"] for result in results] == [expected] * 3
    assert len({(result["peak_live_bytes"], result["h2d_bytes"]) for result in results}) == 1


def test_an_oom_of_gpu_only_is_cured_by_streaming(trials, tmp_path):
    config = tiny.config_of("glm4", head_dim=256, num_attention_heads=16, num_key_value_heads=16)
    job = f"{keys_for(config, tmp_path / 'model')} tokens=65536 device.memory=3GiB new_tokens=1"
    (result,) = trials(job, "runtime=gpu_only")
    assert result["status"] == "oom"
    assert "runtime=streaming" in result["remedy"].splitlines()[-1].split()


def test_the_runtime_is_chosen_and_refusals_say_what_to_do(plan_of, tmp_path):
    glm = keys_for(tiny.config_of("glm4"), tmp_path / "glm")
    (trial,) = plan_of(glm).trials
    assert trial.params["runtime"] == trial.params["runtime.schedule"] == "streaming"
    for line, said in (
        (f"{glm} runtime=layerwise", "use streaming or gpu_only"),
        (f"{glm} weight_format=int8", "use weight_format=exact"),
        (f"{glm} runtime.compile=true", "leave out compile"),
        (f"{glm} runtime.graphs=true", "auto or false"),
        (keys_for(tiny.BASE | {"model_type": "doge"}, tmp_path / "doge"), "doge model.*Use workload=transformers"),
        (keys_for(tiny.BASE | {"model_type": "ours"}, tmp_path / "ours"), "does not know.*alloclab -- python"),
    ):
        with pytest.raises(BadInput, match=said):
            plan_of(line)
