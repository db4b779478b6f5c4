"""The device and allocator of this test process, named by ALLOCLAB_TEST_ON as DEVICE or DEVICE:ALLOCATOR.

DEVICE is cpu, cuda, virtual (with real numbers) or shapes (the virtual GPU with shapes only).
"""

import contextlib
import os
from dataclasses import replace

import oracle
import synthetic

from alloclab.allocators.arena import Arena
from alloclab.allocators.caching import Caching
from alloclab.allocators.expandable import Expandable
from alloclab.allocators.planned import Planned
from alloclab.allocators.remap import Remap
from alloclab.allocators.rmm_pool import RmmPool
from alloclab.devices import Device, discover
from alloclab.devices.units import GIB, KIB, MIB
from alloclab.devices.virtual import VirtualGPU
from alloclab.probe.capture import Capture
from alloclab.probe.settings import Settings
from alloclab.traces.packing.planner import make_plan
from alloclab.trials.analysis.reading import Reading
from alloclab.trials.conclusion import conclude
from alloclab.trials.records.files import cache_folder
from alloclab.trials.run import FINISHED

BACKENDS = {backend.name: backend for backend in (Caching, Expandable, RmmPool, Arena, Remap, Planned)} | {
    "oracle": oracle.RealPool
}
CARD = Device("virtual", "test", 8 * GIB, 371 * MIB, (8, 6), 82, 1536, 100 * KIB, 6 * MIB)
BUDGET_BYTES = 3 * GIB
JOB_PEAK_BYTES = GIB  # what doubts are weighed against, whichever tests ran before


def nearly_right_plan():
    """The contract suite's first requests, but with each block freed at once: every slot is wanted while in use."""
    sizes = [size for _, size in synthetic.random_requests(0, 1500) if size]
    return make_plan(synthetic.trace_of([step for size in sizes for step in ((0, size), (0, 0))]))


kind, _, allocator_name = os.environ.get("ALLOCLAB_TEST_ON", "cpu").partition(":")
gpu = VirtualGPU(CARD, real_numbers=kind == "virtual") if kind in ("virtual", "shapes") else None
allocator = None
if allocator_name:
    allocator = BACKENDS[allocator_name]()
    if isinstance(allocator, Planned):
        allocator.in_use = nearly_right_plan()
    allocator.start(CARD if gpu else discover.require_real_gpu(), BUDGET_BYTES)
device = "cpu" if kind == "cpu" else "cuda"


def computing():
    """Inside, tensors on `device` hold real values."""
    from alloclab.probe.values.real_numbers import RealNumbers

    return RealNumbers() if gpu else contextlib.nullcontext()


def stream_check():
    from alloclab.probe.values.stream_check import StreamCheck

    return StreamCheck(gpu)


@contextlib.contextmanager
def watching(*, shapes_only=kind == "shapes", left_alone=None, uneven=False, peak_bytes=lambda: JOB_PEAK_BYTES):
    """Inside, code runs as a user's job does. Yields the result, with its `run`, complete afterwards."""
    from alloclab.probe.watching import watching

    def stats():
        return replace(allocator.stats(), peak_live_bytes=peak_bytes())

    capture, result = Capture(), {}
    settings = Settings(CARD, "", "", {}, BUDGET_BYTES, not shapes_only, str(cache_folder()), other_side_but=left_alone)
    settings = replace(settings, uneven_routing=uneven)
    try:
        with watching(gpu, settings, capture, stats):
            yield result
    finally:
        capture.figures["peak_live_bytes"] = peak_bytes()
        result["run"] = run = Reading(capture, None, None).run(FINISHED)
        result.update(conclude(None, [replace(run, guesses=())]).to_result())
