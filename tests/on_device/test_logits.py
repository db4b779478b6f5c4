"""The runtime against transformers, in fp32."""

import copy
import functools

import pytest
import rig
import tiny
import torch

from alloclab.runtime import Engine, Settings, load_model
from alloclab.runtime.settings import SCHEDULES

PROMPT, STEPS = 45, 6  # with blocks of 4, decode crosses a block boundary and flushes
IDS = torch.randint(tiny.VOCABULARY, (PROMPT + STEPS,), generator=torch.Generator().manual_seed(1))


@functools.cache
def their_logits(model, prompt=PROMPT):
    model = copy.deepcopy(model)  # dynamic RoPE remembers the longest sequence it has seen
    out = model.generate(
        IDS[None, :prompt],
        max_new_tokens=STEPS + 1,
        prefix_allowed_tokens_fn=lambda _, ids: [IDS[len(ids) % len(IDS)].item()],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat(out.logits)


def assert_matches(saved, name, num_gpu_layers=None, prompt=PROMPT, **settings):
    folder, theirs = saved(name)
    with rig.computing():
        model = load_model(folder, device=rig.device, dtype=torch.float32, num_gpu_layers=num_gpu_layers)
        defaults = {"chunk": 16, "num_kv_buffers": 2, "block_size": 4, "slot_tokens": 12}
        engine = Engine(model, Settings(**defaults | settings), prompt + STEPS)
        logits = [engine.prefill(IDS[:prompt]).cpu()]
        logits += [engine.decode(token).cpu() for token in IDS[prompt : prompt + STEPS].tolist()]
    torch.testing.assert_close(torch.stack(logits), their_logits(theirs, prompt), atol=1e-4, rtol=0)


@pytest.mark.parametrize("schedule", ["layerwise", "streaming"])
@pytest.mark.parametrize(
    ("chunk", "buffers", "blocks"), [(2, 1, 0), (7, 2, 2), (11, 3, 6), (44, 4, 0), (64, 1, 12), (13, 2, 99)]
)
def test_chunks_buffers_and_resident_blocks(saved, schedule, chunk, buffers, blocks):
    assert_matches(saved, "llama3", schedule=schedule, chunk=chunk, num_kv_buffers=buffers, num_gpu_blocks=blocks)


@pytest.mark.parametrize("num_gpu_layers", [None, 1], ids=["weights on card", "weights offloaded"])
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", tiny.MODELS)
def test_every_family_schedule_and_offload_mode(saved, name, schedule, num_gpu_layers):
    assert_matches(saved, name, num_gpu_layers, schedule=schedule, num_gpu_blocks=1)


@pytest.mark.parametrize("num_gpu_layers", [0, 5])
def test_no_layer_or_every_layer_on_the_card(saved, num_gpu_layers):
    assert_matches(saved, "llama3", num_gpu_layers)


@pytest.mark.parametrize("option", ["preallocate_output", "chunk_rope"])
def test_concat_options(saved, option):
    assert_matches(saved, "llama3", schedule="concat", **{option: True})


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_prompt_of_one_token(saved, schedule):
    assert_matches(saved, "llama3", prompt=1, schedule=schedule)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_stays_near_fp32(saved, dtype):
    folder, theirs = saved("qwen2")
    with rig.computing():
        engine = Engine(load_model(folder, device=rig.device, dtype=dtype), Settings("streaming", 16), PROMPT)
        logits = engine.prefill(IDS[:PROMPT]).cpu()
    assert logits.dtype == dtype
    torch.testing.assert_close(logits.float(), their_logits(theirs)[0], atol=40 * torch.finfo(dtype).eps, rtol=0)


def test_generate_is_greedy_resumable_and_stops(saved):
    folder, theirs = saved("llama3")
    expected = theirs.generate(IDS[None, :PROMPT], max_new_tokens=12, do_sample=False)[0, PROMPT:].tolist()
    with rig.computing():
        model = load_model(folder, device=rig.device, dtype=torch.float32)
        engine = Engine(model, Settings(chunk=16, block_size=8), PROMPT + 11)
        engine.prefill(IDS[:PROMPT])
        assert engine.generate(5) + engine.generate(7) == expected
        with pytest.raises(ValueError, match="max_tokens=56"):
            engine.generate(1)
        engine.prefill(IDS[:PROMPT])
        assert engine.generate(12, {expected[3]}) == expected[: expected.index(expected[3]) + 1]


def test_decode_refuses_several_tokens_and_loses_nothing(saved):
    folder, theirs = saved("llama3")
    with rig.computing():
        engine = Engine(load_model(folder, device=rig.device, dtype=torch.float32), Settings(), PROMPT + STEPS)
        engine.prefill(IDS[:PROMPT])
        with pytest.raises(ValueError, match="one token, not 2"):
            engine.decode(IDS[PROMPT : PROMPT + 2].tolist())
        logits = engine.decode(int(IDS[PROMPT])).cpu()
    torch.testing.assert_close(logits, their_logits(theirs, PROMPT)[1], atol=1e-4, rtol=0)
