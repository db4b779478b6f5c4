"""Loads tiny models from their checkpoints with the library's own code, then from their configs alone.

Prints the card's memory for both as JSON. The arguments name the groups of cases to run.
"""

import gc
import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig, PreTrainedModel

SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "vocab_size": 3000}
facts = {}
transformers.logging.disable_progress_bar()


def memory_of(load):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model = load()
    figures = [torch.cuda.memory_allocated() - before, torch.cuda.max_memory_allocated() - before]
    return [*figures, torch.cuda.memory_reserved(), type(model).__name__]


def without_weights(folder):
    return shutil.copytree(folder, f"{folder}_bare", ignore=shutil.ignore_patterns("*.safetensors"))


def save(folder, kind, **settings):
    config = AutoConfig.for_model(kind, **SIZES, **settings)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder, max_shard_size="2MB")
    return folder, without_weights(folder)


def compare(case, folders, **settings):
    def load(folder):
        model = AutoModelForCausalLM.from_pretrained(folder, **settings)
        return model if "device_map" in settings else model.cuda()

    with mock.patch.object(
        PreTrainedModel, "_load_pretrained_model", staticmethod(PreTrainedModel._load_pretrained_model.__wrapped__)
    ):
        real = memory_of(lambda: load(folders[0]))
    facts[case] = [real, *(memory_of(lambda folder=folder: load(folder)) for folder in folders)]


def plain():
    tied = save("tied", "llama", tie_word_embeddings=True)
    compare("moved", tied)
    compare("converted", tied, dtype=torch.float32)
    compare("on the card", tied, device_map="cuda")
    compare("auto", tied, device_map="auto", dtype=torch.float32)
    experts = save("experts", "mixtral", num_local_experts=4)
    compare("experts, moved", experts)
    compare("experts", experts, device_map="cuda")
    for shard in Path("tied").glob("*.safetensors"):
        Path("tied_bare", shard.name).write_text("version https://git-lfs.github.com/spec/v1\n")
    compare("pointers", tied)


def quantized():
    folders = save("untied", "llama")
    four = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    AutoModelForCausalLM.from_pretrained("untied", quantization_config=four)  # the first leaves a table on the card
    compare("4 bits", folders, device_map="auto", quantization_config=four)
    compare("8 bits", folders, device_map="auto", quantization_config=BitsAndBytesConfig(load_in_8bit=True))
    config = json.loads(Path("untied_bare/config.json").read_text())
    Path("untied_bare/config.json").write_text(json.dumps(config | {"quantization_config": four.to_dict()}))
    facts["saved in 4 bits"] = [
        facts["4 bits"][0],
        memory_of(lambda: AutoModelForCausalLM.from_pretrained("untied_bare", device_map="auto")),
    ]


for group in sys.argv[1:]:
    globals()[group]()
print("FACTS", json.dumps(facts))
