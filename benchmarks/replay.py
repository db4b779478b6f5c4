"""Native replay beside a Python loop over the same allocator, and how it scales. Measured on the host."""

from __future__ import annotations

import resource
import time

import numpy as np
from scale import sized
from tables import show

from allocators import ALLOCATORS, create, in_fresh_process
from alloclab.devices.presets import virtual_card
from alloclab.devices.units import GIB
from alloclab.traces.format import EVENT, Kind, Trace
from alloclab.traces.replay import Replayer

CAP_BYTES = 64 * GIB
EVENTS = sized(10**6, tiny=2000)


def random_trace(events: int) -> Trace:
    """Sizes from 1 byte to 32 MiB, and about a thousand blocks live."""
    rng, count = np.random.default_rng(0), events // 2
    times = np.arange(count, dtype=float)
    order = np.argsort(np.concatenate([times, times + 0.5 + rng.exponential(1000, count)]), kind="stable")
    rows = np.zeros(events, EVENT)
    rows["address"], rows["kind"] = order % count + 1, np.where(order < count, Kind.ALLOC, Kind.FREE)
    rows["bytes"] = (2 ** rng.uniform(0, 25, count)).astype(np.uint64)[order % count]
    return Trace(rows)


def measure(name: str) -> list[str]:
    replayer = Replayer(create(name), virtual_card("rtx3090"))

    def native_s(trace: Trace) -> float:
        return min(replayer.run(trace, CAP_BYTES).seconds for _ in range(3))

    def python_s(trace: Trace) -> float:
        replayer.open(CAP_BYTES)
        allocate, deallocate, live = replayer.functions.allocate, replayer.functions.deallocate, {}
        events, start = trace.events.tolist(), time.perf_counter()
        for address, size, _, _, kind in events:
            if kind == 0:
                live[address] = allocate(size, 0, None)
            else:
                deallocate(live.pop(address), size, 0, None)
        return time.perf_counter() - start

    million = random_trace(EVENTS)
    native, python = native_s(million), min(python_s(million) for _ in range(3))
    ten = native_s(random_trace(10 * EVENTS))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / GIB
    return [name, f"{native:.3f}", f"{python:.2f}", f"{python / native:.1f}x", f"{ten / native:.1f}x", f"{peak:.2f}"]


if __name__ == "__main__":
    columns = ["allocator", "1M events, s", "Python loop, s", "speed-up", "10M over 1M", "peak RAM, GiB"]
    show("Replay, fastest of 3", columns, [in_fresh_process(measure, name) for name in ALLOCATORS if name != "planned"])
