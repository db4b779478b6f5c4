"""choose_a_card.py STUB PLAN CASE...: a rank that installs an allocator, then picks the third of four cards.

A case is ALLOCATOR:set_device or ALLOCATOR:by_name. Each runs in a fork, and prints a line of JSON.
"""

import ctypes
import json
import os
import sys
from pathlib import Path

stub = ctypes.CDLL(sys.argv[1], os.RTLD_GLOBAL)

from alloclab.allocators import load_backend  # noqa: E402
from alloclab.allocators.plan import Plan  # noqa: E402
from alloclab.devices.presets import preset, virtual_card  # noqa: E402
from alloclab.devices.units import GIB, MIB  # noqa: E402
from alloclab.devices.virtual import VirtualGPU  # noqa: E402
from alloclab.probe.recording.gpu import Recorder  # noqa: E402
from alloclab.traces.format import Kind  # noqa: E402
from alloclab.trials.analysis.reading import trace_of  # noqa: E402

card = virtual_card("rtx3090")
VirtualGPU(card)

import torch  # noqa: E402


def error_of(size, device):
    try:
        torch.empty(size, dtype=torch.uint8, device=device)
    except RuntimeError as error:
        return str(error)


def rank(name, how):
    allocator = load_backend(preset("allocator", name)["backend"])()
    if name == "planned":
        allocator.in_use = Plan.load(Path(sys.argv[2]))
    allocator.start(card, 2 * GIB)
    recorder, before = Recorder(allocator), allocator.stats()
    if how == "set_device":
        torch.cuda.set_device(2)
    kept = torch.empty(100 * MIB, dtype=torch.uint8, device="cuda" if how == "set_device" else "cuda:2")
    stats, trace = allocator.stats(), trace_of(recorder.finish())
    return {
        "case": f"{name}:{how}",
        "cards": [kept.device.index, allocator.card()],
        "live_bytes": stats.live_bytes,
        "allocations": stats.allocations - before.allocations,
        "traced_bytes": trace.events["bytes"][trace.where(Kind.ALLOC)].tolist(),
        "past_the_cap": error_of(3 * GIB, "cuda:2"),
        "touched": ctypes.c_int.in_dll(stub, "cards_touched").value,
        "on_another_card": error_of(1, "cuda:1"),
        "current": torch.cuda.current_device(),
    }


for case in sys.argv[3:]:
    if not os.fork():
        print(json.dumps(rank(*case.split(":"))), flush=True)
        os._exit(0)
    os.wait()
