"""An ordinary transformers `generate()` script for a model with the shapes of Llama 3.1 8B:

alloclab workload=script workload.path=examples/generate_8b.py workload.args=32768
"""

import sys

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

tokens = int(sys.argv[1]) if len(sys.argv) > 1 else 4096
config = LlamaConfig(intermediate_size=14336, num_key_value_heads=8, vocab_size=128256, max_position_embeddings=131072)
with torch.device("cuda"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

ids = torch.randint(config.vocab_size, (1, tokens), device="cuda")
out = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=8, do_sample=True, top_p=0.9)
print(f"{out.shape[1] - tokens} new tokens, peak {torch.cuda.max_memory_allocated() / 2**30:.2f} GiB")
