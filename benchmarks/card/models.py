"""models.py [NAME...]: training steps of public architectures, under AdamW. A line of JSON for each.

It needs timm, transformers and peft, and runs on a card or as a job on the virtual GPU.
"""

from __future__ import annotations

import gc
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil
import torch
from torch import Tensor, nn

Job = tuple[nn.Module, Callable[[], Tensor]]  # a model, and what gives its loss
WARM_STEPS, TIMED_STEPS = 3, 5


def vision(name: str, batch: int, autocast: bool = True, layout: Any = torch.contiguous_format) -> Job:
    import timm

    model = timm.create_model(name).to(memory_format=layout)
    pictures, labels = torch.randn(batch, 3, 224, 224).contiguous(memory_format=layout), torch.randint(1000, (batch,))
    in_bf16 = torch.autocast("cuda", torch.bfloat16, enabled=autocast)
    return model, in_bf16(lambda: nn.functional.cross_entropy(model(pictures), labels))


def language(family: str, task: str, batch: int, tokens: int, saving: str = "", **config: Any) -> Job:
    import peft
    import transformers

    built = transformers.AutoConfig.for_model(family, **config)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(built).train()
    if saving == "checkpointing":
        model.gradient_checkpointing_enable()
    if saving == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    ids = torch.randint(1000, (batch, tokens))
    return model, torch.autocast("cuda", torch.bfloat16)(lambda: model(input_ids=ids, labels=ids).loss)


_LLAMA = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
_LLAMA |= {"num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": True}
_MIXTRAL = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 4, "num_attention_heads": 16}
_MIXTRAL |= {"num_key_value_heads": 4}
CASES: dict[str, Callable[[], Job]] = {
    "resnet50": partial(vision, "resnet50", 256),
    "resnet50, fp32": partial(vision, "resnet50", 128, autocast=False),
    "resnet152": partial(vision, "resnet152", 256),
    "convnext_tiny": partial(vision, "convnext_tiny", 384),
    "convnext_tiny, channels last": partial(vision, "convnext_tiny", 256, layout=torch.channels_last),
    "efficientnet_b0": partial(vision, "efficientnet_b0", 256),
    "vgg16": partial(vision, "vgg16", 128),
    "vit_base": partial(vision, "vit_base_patch16_224", 128),
    "swin_tiny": partial(vision, "swin_tiny_patch4_window7_224", 128),
    "gpt2": partial(language, "gpt2", "CausalLM", 8, 1024),
    "bert": partial(language, "bert", "MaskedLM", 32, 512),
    "t5": partial(language, "t5", "Seq2SeqLM", 16, 512, decoder_start_token_id=0),
    "llama_1b": partial(language, "llama", "CausalLM", 2, 2048, **_LLAMA),
    "llama_1b, lora": partial(language, "llama", "CausalLM", 4, 2048, "lora", dtype="bfloat16", **_LLAMA),
    "llama_1b, checkpointing": partial(
        language, "llama", "CausalLM", 4, 2048, "checkpointing", dtype="bfloat16", **_LLAMA
    ),
    "mixtral": partial(language, "mixtral", "CausalLM", 4, 2048, dtype="bfloat16", **_MIXTRAL),
}


def measure(name: str) -> dict[str, Any]:
    with torch.device("cuda"):
        model, loss = CASES[name]()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])

    def seconds_for(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            loss().backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    seconds_for(WARM_STEPS)
    step_s = seconds_for(TIMED_STEPS) / TIMED_STEPS
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    return {
        "name": name,
        "peak_live_bytes": torch.cuda.max_memory_allocated(),
        "peak_reserved_bytes": torch.cuda.max_memory_reserved(),
        "outside_bytes": total_bytes - free_bytes - torch.cuda.memory_reserved(),
        "resident_bytes": psutil.Process().memory_info().rss,
        "step_s": round(step_s, 5),
    }


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        print(json.dumps(measure(name)), flush=True)
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
