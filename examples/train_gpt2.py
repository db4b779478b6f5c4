"""An ordinary GPT-2 training script, which knows nothing of alloclab:

alloclab workload=script workload.path=examples/train_gpt2.py workload.args="--batch 8 --checkpointing"
"""

import argparse

import torch
from torch.utils.data import DataLoader, TensorDataset
from transformers import GPT2Config, GPT2LMHeadModel

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--checkpointing", action="store_true")
options = parser.parse_args()

with torch.device("cuda"):
    model = GPT2LMHeadModel(GPT2Config(use_cache=False))
if options.checkpointing:
    model.gradient_checkpointing_enable()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
scaler = torch.amp.GradScaler()
data = TensorDataset(torch.randint(model.config.vocab_size, (options.batch * options.steps, 1024)))

for step, (ids,) in enumerate(DataLoader(data, options.batch, shuffle=True, num_workers=2, pin_memory=True)):
    ids = ids.cuda(non_blocking=True)
    with torch.autocast("cuda", torch.float16):
        loss = model(ids, labels=ids).loss
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}, peak {torch.cuda.max_memory_allocated() / 2**30:.2f} GiB")
    torch.cuda.reset_peak_memory_stats()
