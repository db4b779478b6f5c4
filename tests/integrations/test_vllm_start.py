"""These run over a mock with the names of vLLM, so CI can run them. test_vllm.py runs the real one."""

import pytest

pytestmark = pytest.mark.slow

MOCK = """
import os, types, torch

class LLM:
    def __init__(self, model, *, tensor_parallel_size=1, max_model_len=1000, **kwargs):
        assert kwargs == {"load_format": "dummy"} and os.environ["VLLM_NO_USAGE_STATS"] == "1"
        self.weights = torch.empty(1 << 20, device="cuda")
        if max_model_len > 4000:
            raise ValueError(f"To serve at least one request with the model's max seq len ({max_model_len})")
        holding = types.SimpleNamespace
        cache, limits = holding(kv_cache_size_tokens=4000), holding(max_model_len=max_model_len)
        self.llm_engine = holding(vllm_config=holding(cache_config=cache, model_config=limits))
"""


@pytest.fixture
def start(job, tmp_path):
    (tmp_path / "vllm/entrypoints").mkdir(parents=True)
    (tmp_path / "vllm/__init__.py").write_text(
        "__version__ = '0'\nfrom . import envs\nfrom .entrypoints.llm import LLM"
    )
    (tmp_path / "vllm/envs.py").write_text("import torch")  # so it is halfway through when the trial attaches
    (tmp_path / "vllm/entrypoints/llm.py").write_text(MOCK)
    return lambda settings: job(f"import vllm\nvllm.LLM('model', {settings})\nraise SystemExit('it went on')")


def test_the_job_ends_once_the_cache_is_sized(start):
    result = start("")
    assert (result["status"], result["kv_cache_tokens"]) == ("ok", 4000)
    assert any("4,000 tokens of KV: 4.00 requests" in note for note in result["notes"])


def test_too_little_room_for_one_request_is_an_oom_that_no_allocator_is_said_to_cure(start):
    result = start("max_model_len=5000")
    assert result["status"] == "oom" and result["reason"].startswith("vLLM does not start")
    assert "kv_cache_tokens" not in result and "uncapped" not in result["oom"]


def test_several_cards_are_refused_by_name(start):
    result = start("tensor_parallel_size=2")
    assert result["status"] == "unsupported" and "tensor_parallel_size=2" in result["reason"]
