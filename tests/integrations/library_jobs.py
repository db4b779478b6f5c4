"""What the tests of several libraries share."""

import json
import re

# With these lines a job tells its test what it saw. `held` counts the bytes asked for, before any rounding.
SAYING = """
import json, os, sys, torch

def say(**facts):
    print("\\nsaw", json.dumps(facts), flush=True)

def held():
    return torch.cuda.memory_stats().get("requested_bytes.all.current", 0)

def hold(mib):
    return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
"""

# `memory_of` gives the bytes that loading leaves on the card, and the most that it holds there on the way.
LOADING = f"""{SAYING}
import gc, shutil

def memory_of(load):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = held()
    model = load()
    return [held() - before, torch.cuda.memory_stats()["requested_bytes.all.peak"] - before]

def without_weights(folder):
    return shutil.copytree(folder, folder + "_bare", ignore=shutil.ignore_patterns("*.safetensors"))
"""

LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "vocab_size": 4096,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
LLAMA_EMBEDDING = 4096 * 1024
LLAMA_MATRICES = 2 * (4 * 1024 * 1024 + 3 * 1024 * 2048)  # of attention and of the MLP, in both layers
LLAMA_PARAMETERS = 2 * LLAMA_EMBEDDING + LLAMA_MATRICES + 5 * 1024  # the last are the norms


def write_config(folder, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(LLAMA | changes))


def all_said(result):
    """What the job gave to each call of `say`."""
    return [json.loads(text) for text in re.findall("^saw (.*)", result["log"], re.MULTILINE)]


def said(result):
    """Of a job that calls `say` once. If a second rank had run as well, it would have spoken too."""
    (facts,) = all_said(result)
    return facts


def has_note(result, words):
    return any(words in note for note in result.get("notes", ()))
