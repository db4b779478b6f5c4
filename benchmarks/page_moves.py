"""What a warm training step asks of the driver under `remap` and `expandable`, with room to spare and with little.

A language model of 12 layers trains with AdamW on the virtual GPU, and its trace is replayed on cards of several sizes.
Driver time is estimated, at the costs in docs/design/allocator-design.md, and leaves out the waits before unmapping.
"""

from __future__ import annotations

import ctypes
import random

from scale import sized
from tables import show

from allocators import create, in_fresh_process
from alloclab.allocators import install
from alloclab.devices.device import PAGE_BYTES, whole_pages
from alloclab.devices.presets import virtual_card
from alloclab.devices.units import format_bytes
from alloclab.devices.virtual import load_library
from alloclab.probe.recording.gpu import Recorder
from alloclab.traces.format import Trace
from alloclab.traces.replay import Replayer
from alloclab.trials.analysis.reading import trace_of

ALLOCATORS = ("remap", "expandable")
ROOMS = (2.0, 1.1, 1.02)  # the card, over peak live bytes
WARM_STEPS, STEPS = sized((4, 12), tiny=(2, 2))
LAYERS, WIDTH, VOCABULARY, BATCH, LONGEST = sized(12, tiny=1), 768, 50257, 8, 1024


def record_training(lengths: list[int]) -> Trace:
    allocator = install("remap", device="a100_80gb")
    import torch
    from torch import nn

    recorder = Recorder(allocator)
    with torch.device("cuda"):
        layers = [nn.TransformerEncoderLayer(WIDTH, WIDTH // 64, 4 * WIDTH, batch_first=True) for _ in range(LAYERS)]
        model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY))
    optimizer = torch.optim.AdamW(model.parameters())
    for length in lengths:
        recorder.mark("step")
        ids = torch.zeros(BATCH, length, dtype=torch.long, device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            loss = nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return trace_of(recorder.so_far(card=0))


def per_step(name: str, trace: Trace) -> list[str]:
    """For each room: pages of 2 MiB that are mapped, driver calls, and their milliseconds."""
    replayer, driver = Replayer(create(name), virtual_card("a100_80gb")), load_library()
    counters = driver.vgpu_counters().contents

    def totals(part: Trace, cap_bytes: int) -> list[float] | None:
        replayer.open(cap_bytes)  # so that the last replay's memory is not given back on this one's account
        driver.vgpu_start_timeline((ctypes.c_double * 6)(*[1] * 6))
        mapped_bytes, calls = counters.mapped_bytes, counters.mapping_calls
        if replayer.run(part, cap_bytes).failed_at is not None:
            return None
        pages = (counters.mapped_bytes - mapped_bytes) / PAGE_BYTES
        driver.vgpu_read_timeline(reading := (ctypes.c_double * 3)())
        return [pages, counters.mapping_calls - calls, reading[0] * 1e3]

    cells = []
    for room in ROOMS:
        cap_bytes = whole_pages(int(room * trace.peak_live_bytes))
        warm, whole = totals(Trace(trace.events[: trace.phases[WARM_STEPS][0]]), cap_bytes), totals(trace, cap_bytes)
        if warm is None or whole is None:
            cells.append("OOM")
        else:
            cells.append(", ".join(f"{(b - a) / STEPS:.0f}" for a, b in zip(warm, whole, strict=True)))
    return cells


def main() -> None:
    rng = random.Random(0)
    jobs = {
        f"{LONGEST} tokens": [LONGEST] * (WARM_STEPS + STEPS),
        f"{LONGEST // 2} to {LONGEST} tokens": [rng.randint(LONGEST // 2, LONGEST) for _ in range(WARM_STEPS + STEPS)],
    }
    rows = []
    for label, lengths in jobs.items():
        trace = in_fresh_process(record_training, lengths)
        job = f"{label}, {format_bytes(trace.peak_live_bytes)} live"
        rows += [[job, name, *in_fresh_process(per_step, name, trace)] for name in ALLOCATORS]
    columns = ["job", "allocator", *(f"{room:g} of live" for room in ROOMS)]
    show("A warm step: pages mapped, driver calls, and their estimated ms", columns, rows)


if __name__ == "__main__":
    main()
