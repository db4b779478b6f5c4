"""For docs/guides/serving.md: `python generate.py DEVICE_MAP` continues a prompt of 2,048 tokens."""

import sys

import torch
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("llama8b", dtype="auto", device_map=sys.argv[1])
prompt = torch.ones(1, 2048, dtype=torch.long, device="cuda")
model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=4)
