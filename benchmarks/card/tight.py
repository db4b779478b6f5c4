"""A training step's time on a card under each allocator, with 2% to spare and with the whole card. A line of JSON each.

The jobs are those of page_moves.py. Each runs in a process of its own, under `alloclab exec`.
"""

from __future__ import annotations

import json
import random
import subprocess
import sys
import time

import torch
from torch import nn

WARM_STEPS, STEPS, WIDTH, VOCABULARY, ROOM = 4, 24, 768, 50257, 1.02
ALLOCATORS = ("caching", "expandable", "remap")
_DRAWS = random.Random(0)
JOBS = {
    "fixed": [1024] * (WARM_STEPS + STEPS),
    "varied": [_DRAWS.randint(512, 1024) for _ in range(WARM_STEPS + STEPS)],
}


def train(lengths: list[int], cap_bytes: int) -> dict[str, float]:
    if cap_bytes:
        torch.cuda.set_per_process_memory_fraction(cap_bytes / torch.cuda.mem_get_info()[1])
    torch.manual_seed(0)
    with torch.device("cuda"):
        layers = [nn.TransformerEncoderLayer(WIDTH, WIDTH // 64, 4 * WIDTH, batch_first=True) for _ in range(12)]
        model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY))
    optimizer, times, loss = torch.optim.AdamW(model.parameters()), [time.perf_counter()], torch.zeros(())
    for step, length in enumerate(lengths, 1):
        ids = torch.randint(1000, (8, length), device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            loss = nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (WARM_STEPS, len(lengths)):
            torch.cuda.synchronize()
            times.append(time.perf_counter())
    stats = torch.cuda.memory_stats()
    return {
        "first_steps_s": round(times[1] - times[0], 2),
        "step_ms": round((times[2] - times[1]) / STEPS * 1e3, 1),
        "loss": round(loss.item(), 4),
        "peak_live_bytes": stats["requested_bytes.all.peak"],
        "peak_reserved_bytes": stats["reserved_bytes.all.peak"],
    }


def measure(job: str, allocator: str, cap_bytes: int) -> dict[str, int]:
    alloclab = [sys.executable, "-c", "from alloclab.experiments.cli import main; main()"]
    command = [*alloclab, "exec", f"allocator={allocator}", "--", sys.executable, __file__, job, str(cap_bytes)]
    figures = json.loads(subprocess.check_output(command))
    print(json.dumps({"job": job, "allocator": allocator, "cap_bytes": cap_bytes or None, **figures}), flush=True)
    return figures


def main() -> None:
    for job in JOBS:
        cap_bytes = int(ROOM * measure(job, "caching", 0)["peak_live_bytes"])
        for allocator in ALLOCATORS[1:]:
            measure(job, allocator, 0)
        for allocator in ALLOCATORS:
            measure(job, allocator, cap_bytes)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        try:
            print(json.dumps(train(JOBS[sys.argv[1]], int(sys.argv[2]))))
        except torch.OutOfMemoryError:
            print(json.dumps({"oom": True}))
