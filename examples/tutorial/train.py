"""The tutorial's job: a few training steps of GPT-2, which run out of memory on a 12 GB card."""

import argparse

import torch
from transformers import GPT2Config, GPT2LMHeadModel

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8)
batch = parser.parse_args().batch

with torch.device("cuda"):
    model = GPT2LMHeadModel(GPT2Config(use_cache=False))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)

for _ in range(3):
    ids = torch.randint(model.config.vocab_size, (batch, 1024), device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
