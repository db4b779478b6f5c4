"""Fills a virtual card from two streams with PyTorch's own history on, and saves its snapshot of the last events."""

import json
import random
import sys
from dataclasses import replace

from alloclab.devices.presets import virtual_card
from alloclab.devices.virtual import VirtualGPU

VirtualGPU(replace(virtual_card("rtx3090"), total_bytes=3 << 30))

import torch  # noqa: E402

torch.cuda.memory._record_memory_history(stacks="python", max_entries=600)
rng, live, streams = random.Random(0), [], [torch.cuda.default_stream(), torch.cuda.Stream()]
try:
    for step in range(100_000):
        with torch.cuda.stream(rng.choice(streams)):
            size = rng.randint(1, rng.choice([900, 900_000, 90_000_000]))
            live.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        if len(live) > 10 + step // 8:
            live.pop(rng.randrange(len(live)))
        if step % 150 == 0:
            torch.cuda.empty_cache()
except torch.OutOfMemoryError:
    torch.cuda.memory._dump_snapshot(sys.argv[1])
    truth = {"live_bytes": sum(each.nbytes for each in live), "peak_reserved_bytes": torch.cuda.max_memory_reserved()}
    print(json.dumps(truth))
