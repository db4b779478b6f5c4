"""vLLM, until its KV cache is sized: `make vllm-check`."""

import pytest
from library_jobs import has_note, write_config

from alloclab.devices.presets import virtual_card
from alloclab.devices.units import GIB

pytestmark = pytest.mark.environment

TOKEN_BYTES = 2 * 2 * 1024 * 2  # a key and a value of 1,024 numbers in bfloat16, in each of two layers


@pytest.fixture
def job_environment(request):
    if (given := request.config.getoption("--environment")) is None:
        pytest.skip("needs an environment that has vLLM: make vllm-check")
    return request.config.invocation_params.dir / given


@pytest.fixture
def start(run, tmp_path):
    def start_llm(settings, status="ok", **changes):
        write_config(tmp_path / "model", **changes)
        program = (
            f"import vllm\nvllm.LLM('model', skip_tokenizer_init=True, {settings})\nraise SystemExit('it went on')"
        )
        return run(program, "device=rtx3090", status=status)

    return start_llm


@pytest.mark.parametrize("is_eager", [True, False], ids=["eager", "compiled"])
def test_the_cache_gets_what_the_weights_leave_of_vllms_share(start, is_eager):
    settings = f"gpu_memory_utilization=0.5, max_num_seqs=4, max_num_batched_tokens=2048, enforce_eager={is_eager}"
    result = start(settings, hidden_size=8192, intermediate_size=16384, num_attention_heads=64)
    layer_parameters = 8192 * (2 * 8192 + 2 * 1024 + 3 * 16384)
    weight_bytes = 2 * (2 * layer_parameters + 2 * 4096 * 8192)  # 2.2 GiB, with both embeddings
    left_bytes = 0.5 * virtual_card("rtx3090").total_bytes - weight_bytes
    assert left_bytes - GIB < result["kv_cache_tokens"] * TOKEN_BYTES < left_bytes  # the rest is for activations
    assert has_note(result, f"vLLM starts, with {result['kv_cache_tokens']:,} tokens")
    assert result["doubt_codes"] == ["stopped_early"] and "refused_connections" not in result


def test_too_little_room_for_one_request_is_an_oom_in_vllms_words(start):
    longest = 4 * GIB // TOKEN_BYTES
    result = start("gpu_memory_utilization=0.15, enforce_eager=True", "oom", max_position_embeddings=longest)
    assert result["reason"].startswith("vLLM does not start. To serve at least one request")
    assert "kv_cache_tokens" not in result


def test_several_cards_are_refused_by_name(start):
    assert "tensor_parallel_size=2" in start("tensor_parallel_size=2", "unsupported")["reason"]


def test_the_servers_engine_is_refused(run, tmp_path):
    write_config(tmp_path / "model")
    program = """
from vllm import AsyncEngineArgs, AsyncLLMEngine
AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model="model", skip_tokenizer_init=True))
"""
    assert "vLLM's server cannot run" in run(program, status="unsupported")["reason"]
