"""What each lossy format costs: KL and perplexity beside the exact model, and the needle. On the CPU or a card.

The text is fed a token at a time after a short prompt, so every prediction reads rounded KV, as in decoding.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from scale import sized
from tables import show
from torch import Tensor
from transformers import AutoTokenizer

from alloclab.runtime import Engine, Settings, load_model
from alloclab.runtime.model import Model
from alloclab.trials.workloads.prompts import needle_prompt

FORMATS = (
    ("exact", "exact"),
    ("k8v8", "exact"),
    ("k8v4", "exact"),
    ("k4v4", "exact"),
    ("exact", "int8"),
    ("k8v8", "int8"),
)
PROMPT_TOKENS = 64
PASSCODES = "48213", "90577", "16384"


def predictions(model: Model, kv_format: str, ids: list[int]) -> Tensor:
    """Log-probabilities [tokens, vocabulary] of each token after the prompt."""
    engine = Engine(model, Settings("gpu_only", kv_format=kv_format), len(ids))
    logits = [engine.prefill(ids[:PROMPT_TOKENS]), *map(engine.decode, ids[PROMPT_TOKENS:-1])]
    return torch.stack(logits).float().log_softmax(-1).cpu()


def finds_needle(model: Model, kv_format: str, tokenizer: Any, tokens: int, passcode: str) -> bool:
    ids, _ = needle_prompt(tokenizer, tokens, passcode)
    engine = Engine(model, Settings("gpu_only", chunk=256, kv_format=kv_format), tokens + 8)
    engine.prefill(ids)
    return passcode in tokenizer.decode(engine.generate(8))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--text", type=Path, help="by default, Python's own help on its execution model")
    parser.add_argument("--tokens", type=int, default=sized(1024, tiny=PROMPT_TOKENS + 2))
    parser.add_argument(
        "--needle-tokens", type=int, nargs=len(PASSCODES), default=sized((500, 1000, 2000), tiny=(128,) * 3)
    )
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = options.text.read_text(encoding="utf-8-sig") if options.text else topics["execmodel"]
    ids = tokenizer.encode(" ".join(text.split()))[: options.tokens]
    if len(ids) <= PROMPT_TOKENS:
        parser.error(f"the text must have more than {PROMPT_TOKENS} tokens")

    rows, exact = [], None
    for kv_format, weight_format in sized(FORMATS, tiny=(FORMATS[0], FORMATS[-1])):
        dtype = getattr(torch, options.dtype)
        model = load_model(options.model, device=options.device, dtype=dtype, weight_format=weight_format)
        predicted = predictions(model, kv_format, ids)
        exact = predicted if exact is None else exact
        kl = (exact.exp() * (exact - predicted)).sum(-1).mean()
        perplexity = predicted.gather(1, torch.tensor(ids[PROMPT_TOKENS:])[:, None]).mean().neg().exp()
        needles = zip(options.needle_tokens, PASSCODES, strict=True)
        found = [tokens for tokens, code in needles if finds_needle(model, kv_format, tokenizer, tokens, code)]
        shown = ", ".join(map(str, found)) or "none"
        rows.append([f"`{kv_format}`", f"`{weight_format}`", f"{kl:.5f}", f"{perplexity:.2f}", shown])
        print("done:", *rows[-1], file=sys.stderr, flush=True)
        del model
    title = f"{options.model} in {options.dtype}, measured on {options.device} over {len(ids):,} tokens"
    show(title, ["`kv_format`", "`weight_format`", "Mean KL", "Perplexity", "Needle found at"], rows)


if __name__ == "__main__":
    main()
