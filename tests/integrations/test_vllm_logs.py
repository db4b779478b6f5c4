"""Tokens of KV beside start-ups on real cards, which docs/guides/serving.md credits: `make vllm-logs`."""

import json

import pytest
from command_line import ROOT

from alloclab.devices.units import MIB

pytestmark = pytest.mark.environment

LLAMA = json.loads((ROOT / "examples/serving/llama8b/config.json").read_text())
QWEN = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "head_dim": 128,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "max_position_embeddings": 40960,
    "num_attention_heads": 32,
    "num_hidden_layers": 36,
    "num_key_value_heads": 8,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "vocab_size": 151936,
}
SERVER = "vllm serve model --skip-tokenizer-init --host 127.0.0.1 --port 18790 --max-model-len"
H100 = "device=h100_80gb", QWEN, "max_model_len=400, max_num_seqs=64, enable_prefix_caching=False"
A5000 = "device=rtx3090 device.memory=23.55GiB device.sms=64", LLAMA, "max_model_len=4096"
RTX_4090 = "device=rtx4090", QWEN
# The card, the model, the command or the settings of vllm.LLM, the start that was logged, and its tokens.
LOGS = {
    "h100-eager": (*H100[:2], f"{H100[2]}, enforce_eager=True", 1, 393_072),
    "h100-eager-2": (*H100[:2], f"{H100[2]}, enforce_eager=True, tensor_parallel_size=2", 1, 906_192),
    "h100-graphs": (*H100, 2, 392_016),
    "a5000-eager": (*A5000[:2], f"{A5000[2]}, enforce_eager=True", 1, 42_016),
    "a5000-eager-2": (*A5000[:2], f"{A5000[2]}, enforce_eager=True, tensor_parallel_size=2", 1, 212_672),
    "4090-eager": (*RTX_4090, f"{SERVER} 32768 --gpu-memory-utilization 0.9 --enforce-eager", 1, 39_504),
    "4090-graphs-2": (*RTX_4090, f"{SERVER} 32768 --tensor-parallel-size 2", 1, 188_912),
    "4090-graphs-first": (*RTX_4090, f"{SERVER} 16384", 1, 32_656),
    "4090-graphs": (*RTX_4090, f"{SERVER} 32768 --gpu-memory-utilization 0.9", 2, 36_480),
}
# On a card their graphs take 0.43 GiB, and here 0.14. That is much of so small a cache.
SMALL_CACHES = ("4090-graphs-first", "4090-graphs")


@pytest.mark.parametrize("name", LOGS)
def test_tokens_of_kv(vllm_environment, tmp_path, trials, name):
    card, model, command, start, real_tokens = LOGS[name]
    assert list(vllm_environment.glob("lib/*/site-packages/vllm-0.32.0*")), "the logs are of vLLM 0.32.0"
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(model))
    if not command.startswith(SERVER):
        llm = f"vllm.LLM('model', skip_tokenizer_init=True, gpu_memory_utilization=0.9, {command})"
        (tmp_path / "job.py").write_text(f"import vllm\nif __name__ == '__main__':\n    {llm}")
        command = "python job.py"
    for _ in range(start):
        caching = f"VLLM_DISABLE_COMPILE_CACHE={int(start == 1)}"
        (result,) = trials(f"{card} workload.environment={vllm_environment} -- {caching} {command}")
    tokens, kv_bytes = result["kv_cache_tokens"], result["vllm"]["kv_bytes"]
    more_bytes = kv_bytes * (1 - real_tokens / tokens)
    print(f"\n{name}: {tokens:,} against {real_tokens:,}, {tokens / real_tokens - 1:+.1%}, {more_bytes / MIB:.0f} MiB")
    assert 0 < more_bytes < 512 * MIB if name in SMALL_CACHES else tokens == pytest.approx(real_tokens, rel=0.05)
