"""choose_a_card.py PLAN CASE...: a process that installs an allocator, picks the third of four cards, and then another.

A case is ALLOCATOR:set_device or ALLOCATOR:by_name. Each runs in a fork, and prints a line of JSON.
"""

import json
import os
import sys
from pathlib import Path

from alloclab.allocators import load_backend
from alloclab.allocators.plan import Plan
from alloclab.devices.presets import preset, virtual_card
from alloclab.devices.units import GIB, MIB
from alloclab.devices.virtual import VirtualGPU
from alloclab.probe.recording.gpu import Recorder
from alloclab.traces.format import Kind
from alloclab.trials.analysis.reading import trace_of

card = virtual_card("rtx3090")
gpu = VirtualGPU(card)
gpu.show_cards(4)

import torch  # noqa: E402


def error_of(size, device):
    try:
        torch.empty(size, dtype=torch.uint8, device=device)
    except RuntimeError as error:
        return str(error)


def rank(name, how):
    allocator = load_backend(preset("allocator", name)["backend"])()
    if name == "planned":
        allocator.in_use = Plan.load(Path(sys.argv[1]))
    allocator.start(card, 2 * GIB)
    recorder, before = Recorder(allocator), allocator.stats()
    if how == "set_device":
        torch.cuda.set_device(2)
    kept = torch.empty(100 * MIB, dtype=torch.uint8, device="cuda" if how == "set_device" else "cuda:2")
    stats, touched = allocator.stats(), [card for card in range(4) if gpu.has_context(card)]
    past_the_cap = error_of(3 * GIB, "cuda:2")
    copies = [kept[: 60 * MIB].to(1), torch.empty(1300 * MIB, dtype=torch.uint8, device=1)]
    fills = torch.empty(1300 * MIB, dtype=torch.uint8, device=2)  # both would not fit under one cap
    del copies[0], fills
    traces = [trace_of(recorder.so_far(card)) for card in (2, 1)]
    return {
        "case": f"{name}:{how}",
        "cards": [kept.device.index, allocator.card()],
        "live_bytes": stats.live_bytes,
        "allocations": stats.allocations - before.allocations,
        "traced_mib": [(trace.events["bytes"][trace.where(Kind.ALLOC)] // MIB).tolist() for trace in traces],
        "live_mib": [allocator.on_card(card).stats().live_bytes // MIB for card in range(4)],
        "torchs_mib": [torch.cuda.memory_allocated(card) // MIB for card in range(4)],
        "in_snapshot": sorted({segment["device"] for segment in torch.cuda.memory_snapshot()}),
        "past_the_cap": [past_the_cap, error_of(GIB, "cuda:1")],
        "touched": touched,
        "current": torch.cuda.current_device(),
    }


for case in sys.argv[2:]:
    if not os.fork():
        print(json.dumps(rank(*case.split(":"))), flush=True)
        os._exit(0)
    os.wait()
