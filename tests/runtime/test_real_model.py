"""SmolLM2-135M with real numbers."""

import subprocess
import sys

import pytest
import tiny
from command_line import ALLOCATORS, ROOT, environment
from sizes import sized

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The river ran past the old mill, and the miller's daughter said: the capital of France is"
JOB = "model=smollm2_135m dtype=float32 chunk=7 block_size=4 num_gpu_blocks=1 num_kv_buffers=2 new_tokens=6"


@pytest.mark.slow
def test_greedy_tokens_are_transformers_own_on_every_device_and_allocator(trials):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ids = AutoTokenizer.from_pretrained(NAME)(PROMPT, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    expected = model.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :].tolist()

    allocators = sized("allocator=arena", f"{ALLOCATORS},planned")
    virtual = trials(f"-m {JOB} {allocators} jobs=2", f"prompt={PROMPT}")
    cpu = trials(f"-m {JOB} device=cpu repeats=2 workload=inference,transformers", f"prompt={PROMPT}")
    assert [result["token_ids"] for result in virtual + cpu] == [expected] * sized(3, 7)
    assert not any("decode_tokens_per_s" in result for result in virtual)
    for result in cpu:
        assert result["prefill_tokens_per_s"] == pytest.approx(sum(result["timing"]["prefill_tokens_per_s"]) / 2)
        assert result["decode_tokens_per_s"] > 0 <= result["decode_spread"]
        assert result["text"] == AutoTokenizer.from_pretrained(NAME).decode(expected)


@pytest.mark.slow
def test_generate_gives_the_same_greedy_tokens_with_our_cache_as_without():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from alloclab.runtime import Settings, offloaded_cache

    chat = [{"role": "user", "content": f"Retell this in your own words: {PROMPT}"}]
    inputs = AutoTokenizer.from_pretrained(NAME).apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    expected = model.generate(**inputs, min_new_tokens=32, max_new_tokens=32, do_sample=False)
    cache = offloaded_cache(model, Settings(chunk=16, block_size=8, num_gpu_blocks=1, slot_tokens=24), 128)
    found = model.generate(**inputs, min_new_tokens=32, max_new_tokens=32, do_sample=False, past_key_values=cache)
    assert found.tolist() == expected.tolist()
    assert cache.get_seq_length() == expected.shape[1] - 1


@pytest.mark.slow
def test_the_needle_is_found(trials):
    tokens = sized(500, 4000)
    line = f"model=smollm2_135m tokens={tokens} chunk={tokens * 3 // 8} block_size=256 num_gpu_blocks=1 new_tokens=8"
    (result,) = trials(line)
    assert (result["tokens"], result["needle_found"]) == (tokens, True)
    (rounded,) = trials(line, "device=cpu", "dtype=float32", "repeats=0", "kv_format=k8v8", "weight_format=int8")
    assert rounded["needle_found"]


@pytest.mark.slow
def test_compile_gives_the_same_tokens_on_the_cpu_and_is_unsupported_with_real_numbers_on_the_virtual_gpu(
    tmp_path, trials
):
    tiny.save("qwen3", tmp_path / "m")
    line = "-m model=hf model.name=m dtype=float32 device=cpu,rtx3090 runtime.compile=false,true repeats=0 new_tokens=3"
    eager, compiled, virtual, refused = trials(line, "prompt=w1 w5 w9 w3")
    assert eager["token_ids"] == compiled["token_ids"] == virtual["token_ids"]
    assert compiled["peak_live_bytes"] > compiled["weight_bytes"]
    assert refused["status"] == "unsupported"


@pytest.mark.slow
def test_compile_with_shapes_only_fuses_kernels_on_the_virtual_gpu(tmp_path, trials):
    tiny.save("qwen3", tmp_path / "m")
    line = "-m model=hf model.name=m model.weights=random tokens=64 new_tokens=2 jobs=1"
    eager, first = trials(line, "runtime.compile=false,true")
    (cached,) = trials(line, "runtime.compile=true")
    assert first["status"] == "ok", first["reason"]
    (rounded,) = trials(line, "runtime.compile=true", "weight_format=int8", "kv_format=k8v8")
    assert rounded["status"] == "ok", rounded["reason"]
    assert first["peak_live_bytes"] == cached["peak_live_bytes"]
    assert 0 < cached["prefill_launches"] < eager["prefill_launches"]


@pytest.mark.slow
def test_the_cpus_trace_is_replayed_through_the_chosen_allocator(trials):
    line = "model=smollm2_135m tokens=64 new_tokens=2 repeats=0 device=cpu allocator=arena min_budget=true"
    (result,) = trials(line)
    assert (result["device_kind"], result["allocator"]) == ("cpu", "arena")
    assert result["weight_bytes"] < result["peak_live_bytes"] <= result["min_budget_bytes"] < 2 * result["weight_bytes"]
    assert any("was replayed through arena" in note for note in result["notes"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["generate_with_runtime", "generate_with_offloaded_cache"])
def test_the_documented_example(tmp_path, name):
    example = ROOT / f"examples/{name}.py"
    assert example.read_text() in (ROOT / "docs/guides/runtime.md").read_text()
    done = subprocess.run(
        [sys.executable, example], env=environment(tmp_path), capture_output=True, text=True, check=True
    )
    assert done.stdout.startswith(" Paris" if name == "generate_with_runtime" else "The capital of France is Paris")
