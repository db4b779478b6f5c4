"""Any mix of prefill, append, decode and generate, under any settings: exact against transformers, and rounded
against the same numbers kept in another place."""

import copy

import pytest
import rig
import tiny
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sizes import sized
from transformers import DynamicCache

from alloclab.runtime import Engine, Settings, load_model
from alloclab.runtime.rounding.formats import KV_BITS
from alloclab.runtime.settings import SCHEDULES

# Under these, the keys that are stored depend on how long the sequence was when they were made.
FAMILIES = [name for name in tiny.MODELS if name not in ("llama_dynamic", "llama_longrope")]
examples = settings(
    max_examples=sized(50, 600) if rig.device == "cpu" else 10,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def tokens(most):
    return st.integers(1, most).flatmap(lambda n: st.lists(st.integers(0, tiny.VOCABULARY - 1), min_size=n, max_size=n))


PREFILL = st.tuples(st.just("prefill"), tokens(40))
LATER = st.tuples(st.just("append"), tokens(25)) | st.tuples(st.sampled_from(("decode", "generate")), tokens(7))
CALLS = st.builds(
    lambda first, rest: [first, *rest], PREFILL, st.lists(LATER | LATER | PREFILL, min_size=2, max_size=6)
)
PLACES = st.fixed_dictionaries(
    {
        "num_kv_buffers": st.integers(1, 3),
        "num_gpu_blocks": st.sampled_from((0, 1, 2, 5, 99)),
        "block_size": st.sampled_from((1, 3, 4, 16)),
        "slot_tokens": st.sampled_from((5, 12, 64)),
    }
)
OFFLOADS = st.fixed_dictionaries(
    {"num_gpu_layers": st.sampled_from((None, 0, 1)), "num_gpu_experts": st.sampled_from((None, 0, 2))}
)
CHUNKS = st.sampled_from((1, 3, 7, 16, 64))


def play(folder, calls, options, **loading):
    """The sequence so far and the logits after it, at each call that gives logits."""
    seen, sequence = [], []
    with rig.computing():
        model = load_model(folder, device=rig.device, dtype=torch.float32, triton=rig.gpu is None, **loading)
        engine = Engine(model, Settings(**options), sum(len(ids) for _, ids in calls))
        assert not (rig.kind == "cuda" and engine.uses_references)
        for call, ids in calls:
            if call == "generate":
                sequence = sequence + engine.generate(len(ids))
                continue
            for part in ids if call == "decode" else [ids]:
                sequence = ids if call == "prefill" else sequence + ([part] if call == "decode" else ids)
                seen.append((sequence, getattr(engine, call)(part).cpu()))
    return seen


@examples
@given(st.sampled_from(FAMILIES), CALLS, st.sampled_from(SCHEDULES), st.booleans(), CHUNKS, PLACES, OFFLOADS)
def test_any_mix_of_calls_gives_transformers_logits(saved, name, calls, schedule, borrows, chunk, places, offloads):
    folder, theirs = saved(name)
    options = {"schedule": schedule, "borrow_kv": borrows and schedule == "layerwise", "chunk": chunk}
    for sequence, logits in play(folder, calls, options | places, **offloads):
        with torch.no_grad():
            torch.testing.assert_close(logits, theirs(torch.tensor([sequence])).logits[0, -1], atol=1e-4, rtol=0)


@examples
@given(
    st.sampled_from(("llama2", "mistral", "qwen2", "gemma3")),
    CALLS.map(lambda calls: [("decode" if call == "generate" else call, ids) for call, ids in calls]),
    st.sampled_from(("layerwise", "streaming")),
    st.booleans(),
    CHUNKS,
    PLACES,
)
def test_rounded_kv_stays_near_the_exact_model_wherever_it_is_kept(
    saved, name, calls, schedule, borrows, chunk, places
):
    folder, theirs = saved(name)
    options = {"schedule": schedule, "borrow_kv": borrows and schedule == "layerwise", "chunk": chunk}
    for sequence, logits in play(folder, calls, options | places | {"kv_format": "k8v8"}):
        # Rounding alone moves a logit by up to 0.23 in 5,000 random calls, and a key in the wrong place by about 1.
        with torch.no_grad():
            torch.testing.assert_close(logits, theirs(torch.tensor([sequence])).logits[0, -1], atol=0.3, rtol=0)


CONVERSATION = [("prefill", list(range(30))), ("decode", [5, 6, 7]), ("append", list(range(40, 55))), ("decode", [9])]


def error_of(seen, theirs):
    with torch.no_grad():
        errors = [logits - theirs(torch.tensor([sequence])).logits[0, -1] for sequence, logits in seen]
    return torch.stack(errors).square().mean().sqrt().item()


def test_fewer_bits_of_kv_cost_more(saved):
    folder, theirs = saved("qwen3")
    options = {"chunk": 8, "block_size": 4, "num_gpu_blocks": 2}
    errors = [error_of(play(folder, CONVERSATION, options | {"kv_format": name}), theirs) for name in KV_BITS]
    assert 1e-4 < errors[0] < errors[1] / 4 and errors[1] < errors[2] < 0.5


@pytest.mark.parametrize("name", ["llama_biased", "gemma3", "qwen3_moe"])
@pytest.mark.parametrize("offloads", [{}, {"num_gpu_layers": 1, "num_gpu_experts": 2}], ids=["on card", "offloaded"])
def test_int8_is_transformers_with_each_row_rounded(saved, name, offloads):
    folder, exact = saved(name)
    theirs = copy.deepcopy(exact)
    for key, weight in theirs.model.layers.named_parameters():
        if weight.dim() > 1 and not key.endswith("gate.weight"):
            step = weight.data.abs().amax(-1, keepdim=True) * (1 / 127.5)
            weight.data = ((weight.data / step + 128).floor().clamp(0, 255) - 127.5) * step
    seen = play(folder, CONVERSATION, {"chunk": 8}, weight_format="int8", **offloads)
    assert error_of(seen, theirs) < 1e-4 < error_of(seen, exact)


def test_an_append_that_is_refused_loses_nothing(saved):
    folder, theirs = saved("llama3")
    with rig.computing():
        engine = Engine(load_model(folder, device=rig.device, dtype=torch.float32), Settings(), 8)
        with pytest.raises(RuntimeError, match="prefill first"):
            engine.append([1])
        engine.prefill([1, 2, 3])
        answer = engine.generate(2)
        for ids, said in (([4, 5, 6, 7], "max_tokens=8"), ([], "one sequence"), ([999], "from 0 to")):
            with pytest.raises(ValueError, match=said):
                engine.append(ids)
        seen = [([1, 2, 3, *answer, 4, 5, 6], engine.append([4, 5, 6]).cpu())]
    assert error_of(seen, theirs) < 1e-5


@pytest.mark.parametrize("name", ["llama_dynamic", "llama_longrope"])
def test_a_rope_that_follows_the_length_appends_as_transformers_does_with_its_cache(saved, name):
    folder, theirs = saved(name)
    calls, cache = [("prefill", list(range(20))), ("append", list(range(40))), ("append", [7])], DynamicCache()
    for (_, ids), (_, logits) in zip(calls, play(folder, calls, {"chunk": 16}), strict=True):
        with torch.no_grad():
            output = theirs(torch.tensor([ids]), None, None, cache)  # by place, since its name differs by release
        torch.testing.assert_close(logits, output.logits[0, -1], atol=1e-4, rtol=0)
