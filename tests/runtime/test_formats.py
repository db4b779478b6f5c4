"""Rounded formats, windows and experts in whole trials, and what is refused."""

import pytest
import tiny
import yaml
from command_line import ROOT
from shapes import GEMMA3_4B, LLAMA_8B, LLAMA_70B, QWEN3_30B, keys_for
from sizes import FOUR_LAYERS

from alloclab.devices.units import GIB
from alloclab.trials.errors import BadInput
from alloclab.trials.workloads.inference import sizing_of

UNRECORDED = "trace=false rerun_uncapped=false"
EVERY_ALLOCATOR = "allocator=caching,expandable,rmm,arena,remap,planned min_budget=false"
IN_A_LAYER, IN_THE_HEAD = 218_103_808, 128256 * 4096  # Llama 3.1 8B's matrices


def packed(**weights):
    weights = {"num_bits": 4, "strategy": "group", "group_size": 128} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


@pytest.mark.parametrize(
    ("quantization", "said"),
    [
        ({"quant_method": "gptq", "bits": 3}, "bits=3"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ({"quant_method": "awq", "version": "gemv"}, "version='gemv'"),
        ({"quant_method": "awq", "modules_to_not_convert": ["down_proj"]}, "leaves model.layers.0.mlp.down_proj"),
        ({"quant_method": "fp8"}, "not supported with fp8"),
        (packed(num_bits=8), "num_bits=8"),
        (packed(actorder="group"), "actorder='group'"),
        (packed() | {"format": "nvfp4-pack-quantized"}, "format='nvfp4-pack-quantized'"),
        (packed() | {"ignore": ["re:.*down_proj"]}, "leaves model.layers.0.mlp.down_proj unquantized"),
        (packed() | {"config_groups": 7}, "not as compressed-tensors writes it"),
    ],
)
def test_other_quantizations_are_refused_by_name(plan_of, tmp_path, quantization, said):
    with pytest.raises(BadInput, match=said):
        plan_of(keys_for(LLAMA_8B | {"quantization_config": quantization}, tmp_path / "model"))


@pytest.mark.parametrize(
    ("quantization", "bits"),
    [
        (
            {"quant_method": "awq", "modules_to_not_convert": ["gate"]},
            4 + 24 / 128,
        ),  # a scale and a zero for each group
        ({"quant_method": "gptq", "sym": True}, 4 + 16 / 128),
    ],
)
def test_awq_and_gptq_are_sized_from_their_config(plan_of, tmp_path, quantization, bits):
    (trial,) = plan_of(keys_for(LLAMA_8B | {"quantization_config": quantization}, tmp_path / "model")).trials
    expected = 32 * IN_A_LAYER * bits / 8 + 4 * IN_THE_HEAD
    assert sizing_of(trial.spec).device_weight_bytes == pytest.approx(expected, rel=0.001)


def test_gguf_and_settings_that_cannot_work_are_refused(plan_of, tmp_path):
    (tmp_path / "llama").mkdir()
    (tmp_path / "llama/Q4_K_M.gguf").write_bytes(b"GGUF")
    for line, said in (
        ("model=hf model.name=llama", "GGUF files are not read"),
        ("model=hf model.name=llama/Q4_K_M.gguf", "GGUF files are not read"),
        ("kv_format=k8v8 runtime=concat", "concat keeps KV exact"),
        ("kv_format=k4v8", "k8v8, k8v4, k4v4"),
        ("weight_format=int4", "exact, int8"),
        (f"{keys_for(QWEN3_30B, tmp_path / 'moe')} runtime.compile=true", "compile is not supported for a mixture"),
    ):
        with pytest.raises(BadInput, match=said):
            plan_of(line)


@pytest.mark.slow
@pytest.mark.parametrize("card", ["rtx3090", "t4"])
def test_decode_is_estimated_by_the_bytes_that_each_format_reads(trials, tmp_path, card):
    rates = yaml.safe_load((ROOT / f"conf/device/{card}.yaml").read_text())
    four_bits = keys_for(LLAMA_8B | {"num_hidden_layers": 4, "quantization_config": packed()}, tmp_path / "model")
    for keys, kv_bits, weight_bits, lossy in (
        (f"{FOUR_LAYERS} kv_format=k8v8 weight_format=int8", 8.5, 8, ["kv_format=k8v8", "weight_format=int8"]),
        (f"{four_bits} kv_format=k4v4", 4.5, 4.125, ["kv_format=k4v4", "weight_format=int4"]),
    ):
        (result,) = trials(f"device={card} tokens=65536 new_tokens=3 {keys} {UNRECORDED}")
        read_bytes = 4 * (65536 * 2048 * kv_bits + IN_A_LAYER * weight_bits) / 8 + 2 * IN_THE_HEAD
        floor_s = read_bytes / (rates["memory_gb_s"] * 1e9)
        assert floor_s <= result["est_decode_s_per_token"] <= 1.2 * floor_s / rates["memory_share"]
        assert result["lossy"] == lossy
        assert not [note for note in result["notes"] if "plain PyTorch" in note]


@pytest.mark.slow
def test_llama_8b_at_long_contexts_on_the_rtx3090(trials):
    both = "kv_format=k8v8 weight_format=int8"
    for keys, most_ms in (("", 130), ("kv_format=k8v8", 27), (both, 17), (f"{both} tokens=131000", 25)):
        (result,) = trials(f"device=rtx3090 {keys} {UNRECORDED}")
        assert result["est_decode_s_per_token"] <= most_ms / 1000
        assert ("lossy" in result) == bool(keys)
        assert result["decode_launches"] <= 10 or result["h2d_bytes"]


@pytest.mark.slow
def test_graphs_spare_the_host_and_are_timed_at_the_length_of_the_sequence(trials):
    job = f"{FOUR_LAYERS} device=h100_80gb kv_format=k8v8 weight_format=int8 {UNRECORDED}"
    graphs, eager = trials(f"-m {job} tokens=1024 runtime.graphs=auto,false")
    assert (graphs["decode_graphs"], eager["decode_graphs"]) == (1, 0)
    assert graphs["decode_launches"] <= 10 < 4 * 15 < eager["decode_launches"]
    assert graphs["est_decode_s_per_token"] < 0.8 * eager["est_decode_s_per_token"]
    # Both read 8,000 keys for a token, on average. The cache of the first has places for twice as many.
    (growing,), (level,) = (trials(f"{job} {each}") for each in ("tokens=1 new_tokens=16000", "tokens=7992"))
    assert growing["est_decode_s_per_token"] == pytest.approx(level["est_decode_s_per_token"], rel=0.01)


@pytest.mark.slow
def test_all_offloaded_and_rounded_fits_under_every_allocator(trials):
    job = f"{FOUR_LAYERS} tokens=8192 chunk=512 new_tokens=2 device.memory=1800MiB runtime.offload_weights=true"
    kept = "runtime.num_gpu_layers=1 num_gpu_blocks=2 kv_format=k8v4 weight_format=int8"
    results = trials(f"-m {EVERY_ALLOCATOR} {job} {kept}")
    assert [result["status"] for result in results] == ["ok"] * 6
    assert len({(result["peak_live_bytes"], result["h2d_bytes"]) for result in results}) == 1
    assert results[0]["peak_by_kind"]["weights"] == pytest.approx(3 * IN_A_LAYER, rel=0.01)  # two are the ring


@pytest.mark.slow
def test_what_sizing_keeps_on_the_card_of_the_new_families_fits(trials, tmp_path):
    moe = keys_for(QWEN3_30B | {"num_hidden_layers": 2}, tmp_path / "moe")
    for result in trials(f"-m {moe} tokens=8192 device.memory=3500MiB weight_format=exact,int8 {UNRECORDED}"):
        assert result["status"] == "ok"
        assert 0 < result["num_gpu_experts"] < 128
        assert any("routing is even" in note for note in result["notes"])
    gemma = keys_for(GEMMA3_4B | {"text_config": GEMMA3_4B["text_config"] | {"num_hidden_layers": 12}}, tmp_path / "g")
    job = f"{gemma} tokens=65536 chunk=1024 budget=4500MiB runtime=streaming new_tokens=2 {UNRECORDED}"
    (result,) = trials(job)
    assert result["status"] == "ok"
    assert 0 < result["resident_kv_bytes"] < result["resident_kv_bytes"] + result["host_pinned_bytes"] < 0.55 * GIB


@pytest.mark.slow
def test_a_mixture_that_fits_only_while_routing_is_even_has_a_doubt(trials, tmp_path):
    wide = tiny.config_of("qwen3_moe", moe_intermediate_size=16384, num_experts=16, num_experts_per_tok=1)
    job = f"{keys_for(wide, tmp_path / 'moe')} tokens=4096 new_tokens=2 runtime.num_gpu_experts=16 {UNRECORDED}"
    tight, roomy = trials(f"-m {job} num_gpu_blocks=5 budget=800MiB,1200MiB")  # one expert may need 256 MiB
    assert (tight["status"], tight["doubt_codes"], roomy.get("doubt_codes")) == ("ok", ["uneven_experts"], None)


@pytest.mark.slow
def test_the_remedy_for_a_model_larger_than_the_card_is_to_offload_it(trials, tmp_path):
    job = f"{keys_for(LLAMA_70B | {'num_hidden_layers': 16}, tmp_path / 'model')} tokens=1024 new_tokens=2"
    (result,) = trials(job)
    assert (result["status"], result["remedy"].splitlines()[-1]) == ("oom", "runtime.offload_weights=true")
    assert "missing" not in result["remedy"]
    (cured,) = trials(job, *result["remedy"].splitlines()[-1].split())
    assert cured["status"] == "ok"
