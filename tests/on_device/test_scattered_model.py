"""SmolLM2 under remap, with its free memory in pieces that change after each chunk of each layer."""

import gc
import random

import rig
import torch

from alloclab.devices.units import MIB
from alloclab.runtime import Engine, Settings, load_model

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = list(range(1000, 1040))
SETTINGS = Settings(chunk=20, block_size=8, num_gpu_blocks=1, num_kv_buffers=2)


def take(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def generate(model, between_chunks):
    engine = Engine(model, SETTINGS, 50, between_chunks)
    return engine.prefill(PROMPT).cpu(), engine.generate(6)


def generate_in_little_room(model):
    pins, rng, addresses = [], random.Random(0), set()

    def scatter(_share):
        pins.extend(take(rng.randrange(MIB, 5 * MIB)).fill_(255) for _ in range(12))
        rng.shuffle(pins)
        del pins[6:]
        addresses.add(take(rng.randrange(20 * MIB, 30 * MIB)).fill_(255).data_ptr())
        if rng.random() < 0.1:
            torch.cuda.empty_cache()

    answer = generate(model, scatter)
    assert len(addresses) > 20
    return answer


def test_tokens_and_logits_do_not_change():
    with rig.computing():
        model = load_model(NAME, dtype=torch.float32)
        expected_logits, expected_tokens = generate(model, lambda _: None)
        logits, tokens = generate_in_little_room(model)
    assert tokens == expected_tokens
    assert torch.equal(logits, expected_logits)


def test_the_stream_check_passes():
    gc.collect()
    with rig.stream_check():
        generate_in_little_room(load_model(NAME, random_weights=True))
