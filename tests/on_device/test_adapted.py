"""Families that run through transformers' own layers, against transformers in fp32."""

import copy
import random

import pytest
import rig
import tiny
import torch
from safetensors.torch import load_file, save_file
from sizes import sized
from transformers import AutoConfig, AutoModelForCausalLM

from alloclab.runtime import Engine, Settings, UnsupportedModel, load_model, offloaded_cache
from alloclab.runtime.adapter import attention, cache

SETTINGS = Settings("streaming", chunk=7, num_kv_buffers=2, num_gpu_blocks=1, block_size=4, slot_tokens=12)
IDS = torch.randint(tiny.VOCABULARY, (1, 40), generator=torch.Generator().manual_seed(1))
GREEDY = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 6}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that tiny models, too, attend in several."""
    for module in (attention, cache):
        monkeypatch.setattr(module, "UNPACKED_KEYS", 11)
    monkeypatch.setattr(attention, "SCORES", 150)


def random_calls(draw):
    def ids(most):
        return draw.choices(range(tiny.VOCABULARY), k=draw.randint(1, most))

    later = [("append", ids(25)), ("decode", ids(1)), ("decode", ids(1)), ("generate", ids(4)), ("prefill", ids(30))]
    return [("prefill", ids(20) + [3] * 12), *draw.sample(later, len(later)), ("decode", ids(1))]


def differences(folder, theirs, draw, kv_format="exact"):
    """Under random settings that leave KV on the host, for a random mix of calls."""
    calls, sequence, seen = random_calls(draw), [], []
    places = {"num_gpu_blocks": draw.randint(0, 2), "block_size": draw.choice((1, 3, 4)), "kv_format": kv_format}
    settings = Settings(
        "streaming", draw.choice((5, 16)), draw.randint(1, 3), slot_tokens=draw.choice((5, 12)), **places
    )
    offloads = {"num_gpu_layers": draw.choice((None, 0, 1)), "num_gpu_experts": draw.choice((None, 0, 2))}
    with rig.computing():
        model = load_model(folder, device=rig.device, dtype=torch.float32, **offloads)
        engine = Engine(model, settings, sum(len(ids) for _, ids in calls))
        for call, ids in calls:
            if call == "generate":
                sequence = sequence + engine.generate(len(ids))
                continue
            sequence = ids if call == "prefill" else sequence + ids
            seen.append((sequence, getattr(engine, call)(ids).cpu()))
    assert model.traffic.h2d_bytes and all(each.host_bytes for each in engine.caches)
    with torch.no_grad():
        return torch.stack([logits - theirs(torch.tensor([ids])).logits[0, -1] for ids, logits in seen]).abs()


@pytest.mark.parametrize("name", tiny.ADAPTED)
def test_any_mix_of_calls_gives_transformers_logits(saved, name):
    for seed in range(sized(2 if rig.device == "cpu" else 1, 10)):
        assert differences(*saved(name), random.Random(f"{name} {seed}")).max() < 1e-4


@pytest.mark.parametrize("name", ["glm4", "gemma2", "gpt_oss", "deepseek_v2"])
def test_rounded_kv_stays_near_the_exact_model(saved, name):
    eight, four = (differences(*saved(name), random.Random(0), each).mean() for each in ("k8v8", "k4v4"))
    assert 1e-5 < eight < min(four / 4, 0.02)


def on_device(model):
    return copy.deepcopy(model).to(rig.device)


def assert_generates_alike(theirs, ids, max_tokens=80):
    expected = copy.deepcopy(theirs).generate(ids, **GREEDY)
    with rig.computing():
        ours = offloaded_cache(model := on_device(theirs), SETTINGS, max_tokens)
        found = model.generate(ids.to(rig.device), past_key_values=ours, **GREEDY)
        logits = torch.cat(found.logits).cpu()
    torch.testing.assert_close(logits, torch.cat(expected.logits), atol=1e-4, rtol=0)
    assert ours.get_seq_length() == expected.sequences.shape[1] - 1
    return model, ours, expected.sequences


@pytest.mark.parametrize("name", ["llama3", "qwen3_5", "gemma4_shared"])
def test_generate_goes_on_from_our_cache_and_leaves_the_model_as_it_was(saved, name):
    _, theirs = saved(name)
    model, ours, answered = assert_generates_alike(theirs, IDS)
    turn = torch.cat((answered, IDS[:, :10]), 1)
    expected = torch.cat(theirs.generate(turn, **GREEDY).logits)
    with rig.computing():
        given = {"input_ids": turn.to(rig.device), "attention_mask": torch.ones_like(turn).to(rig.device), **GREEDY}
        for found in (model.generate(past_key_values=ours, **given), model.generate(**given)):
            torch.testing.assert_close(torch.cat(found.logits).cpu(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("tokens", [40, 22], ids=["a long prompt", "an answer that makes it long"])
def test_phis_rope_follows_the_whole_length_and_not_a_chunks(tmp_path, tokens):
    rope = tiny.rope("longrope", short_factor=[1.0] * 8, long_factor=[3.0] * 8)
    theirs = tiny.save("phi3", tmp_path, original_max_position_embeddings=24, sliding_window=None, **rope)
    assert_generates_alike(theirs, IDS[:, :tokens])


def test_a_plain_call_gives_the_logits_of_every_token(saved):
    _, theirs = saved("gpt_oss")
    with rig.computing():
        ours = offloaded_cache(model := on_device(theirs), SETTINGS, 40)
        logits = model(IDS.to(rig.device), past_key_values=ours).logits.cpu()
    torch.testing.assert_close(logits, theirs(IDS).logits, atol=1e-4, rtol=0)


def test_what_our_cache_cannot_serve_is_refused_and_loses_nothing(saved):
    _, theirs = saved("glm4")
    with rig.computing():
        ours, ids = offloaded_cache(model := on_device(theirs), SETTINGS, 40), IDS.to(rig.device)
        model(ids[:, :30], past_key_values=ours)
        for given, said in (
            ({"input_ids": ids}, "max_tokens=40"),
            ({"input_ids": ids[:, :2].repeat(2, 1)}, "one sequence"),
            ({"input_ids": ids[:, :2], "attention_mask": ids[:, :32] * 0}, "no padding"),
            ({"input_ids": ids[:, :2], "output_hidden_states": True}, "output_hidden_states"),
            ({"input_ids": ids[:, :2], "labels": ids[:, :2]}, "labels"),
        ):
            with pytest.raises(ValueError, match=said):
                model(past_key_values=ours, **given)
        with pytest.raises(ValueError, match="another model"):
            on_device(model)(ids, past_key_values=ours)
        with pytest.raises(RuntimeError, match="not to a part"):
            model.model(ids, past_key_values=ours)
        with pytest.raises(ValueError, match="cut back"):
            ours.crop(-1)
        logits = model(ids[:, 30:], past_key_values=ours).logits.cpu()
    torch.testing.assert_close(logits, theirs(IDS).logits[:, 30:], atol=1e-4, rtol=0)


def test_a_step_that_was_interrupted_is_not_built_on(saved):
    def interrupt(*_):
        raise KeyboardInterrupt

    _, theirs = saved("glm4")
    with rig.computing():
        ours, ids = offloaded_cache(model := on_device(theirs), SETTINGS, 40), IDS.to(rig.device)
        with model.model.layers[1].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            model(ids, past_key_values=ours)
        with pytest.raises(RuntimeError, match="reset"):
            model(ids, past_key_values=ours)
        ours.reset()
        logits = model(ids, past_key_values=ours).logits.cpu()
    torch.testing.assert_close(logits, theirs(IDS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"model_type": "gpt_neo", "num_layers": 2, "attention_types": [[["global"], 2]]}, "interface"),
        ({"model_type": "bert"}, "neither causal"),
        ({"model_type": "llama4_text", "attention_chunk_size": 8, "intermediate_size_mlp": 8}, "neither causal"),
        ({"model_type": "doge"}, "a mask of its own"),
        ({"model_type": "mamba"}, "forget the past"),
        ({"model_type": "recurrent_gemma", "lru_width": 64}, "outside the cache"),
    ],
    ids=lambda each: each["model_type"] if isinstance(each, dict) else "",
)
def test_a_family_that_leaves_the_interface_is_refused_by_name(fields, said):
    config = tiny.BASE | fields | {"pad_token_id": 0}
    config.pop("num_hidden_layers" if "num_layers" in fields else "head_dim")
    with pytest.raises(UnsupportedModel, match=f"this {fields['model_type']} model: .*{said}"):
        load_model(config, device=rig.device)
    with pytest.raises(UnsupportedModel, match=said):
        offloaded_cache(AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)), SETTINGS, 8)


def test_a_checkpoint_that_lacks_a_weight_is_refused(tmp_path):
    tiny.save("glm4", tmp_path).save_pretrained(tmp_path)
    tensors = {name: each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()}
    del tensors["model.norm.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UnsupportedModel, match=r"no tensor model\.norm\.weight"):
        load_model(tmp_path, device=rig.device)
