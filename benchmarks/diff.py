"""`alloclab diff` of two PyTorch snapshots of a million events each. Measured on the host."""

from __future__ import annotations

import json
import pickle
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
from scale import sized
from tables import show

from allocators import in_fresh_process
from alloclab.devices.units import GIB, MIB

EVENTS, SITES, DEPTH = sized(1_000_000, tiny=5000), 2000, 30
EXTRA_BYTES, EXTRA_LINE = 512 * MIB, 5
RUN = Path(__file__).resolve().parent.parent / "run.py"


def write_snapshot(path: Path, edited: bool) -> None:
    """As PyTorch writes one: each event has its own list of frames, and equal frames are one object.

    The edit adds a line that keeps a tensor, which moves every other line of the script.
    """
    rng = random.Random(0)
    library = [{"filename": f"/env/torch/nn/m{n % 40}.py", "line": n, "name": f"f{n % 300}"} for n in range(3000)]
    script = [{"filename": "/project/train.py", "line": 10 + n + edited, "name": "<module>"} for n in range(50)]
    stacks = [[*rng.sample(library, DEPTH - 1), rng.choice(script)] for _ in range(SITES)]
    events: list[dict[str, Any]] = []

    def add(action: str, address: int, size: int, frames: list[dict[str, Any]]) -> None:
        event = {"action": action, "addr": address, "size": size, "stream": 0, "time_us": len(events)}
        events.append(event | {"compile_context": "N/A", "user_metadata": "", "frames": list(frames)})

    live = []
    while len(events) < EVENTS:
        if len(live) > rng.randrange(1000, 2000):
            block = live.pop(rng.randrange(len(live)))
            add("free_requested", *block)
            add("free_completed", *block)
        else:
            live.append(((len(events) + 2) << 32, int(2 ** rng.uniform(9, 25)), rng.choice(stacks)))
            add("alloc", *live[-1])
    if edited:
        add("alloc", 1 << 32, EXTRA_BYTES, [script[0] | {"line": EXTRA_LINE}])
        events.insert(0, events.pop())
    path.write_bytes(pickle.dumps({"segments": [], "device_traces": [events]}))


def measure(old: Path, new: Path) -> tuple[float, float, int]:
    """Seconds, CPU seconds, and the most that the command and its children held at once, sampled every 20 ms."""
    start, before, peak_bytes = time.perf_counter(), psutil.Process().cpu_times(), 0
    process = psutil.Popen([sys.executable, RUN, "diff", "--json", old, new], stdout=subprocess.PIPE)
    while process.poll() is None:
        try:
            family = [process, *process.children(recursive=True)]
            peak_bytes = max(peak_bytes, sum(each.memory_info().rss for each in family))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.02)
    seconds, after = time.perf_counter() - start, psutil.Process().cpu_times()
    changes = json.load(process.stdout)["by_line"]
    if changes != [{"line": f"project/train.py:{EXTRA_LINE} in <module>", "bytes": EXTRA_BYTES}]:
        raise SystemExit(f"diff did not name the one new line: {changes[:3]}")
    cpu_s = after.children_user + after.children_system - before.children_user - before.children_system
    return seconds, cpu_s, peak_bytes


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        old, new = Path(folder, "old.pickle"), Path(folder, "new.pickle")
        in_fresh_process(write_snapshot, old, False)
        in_fresh_process(write_snapshot, new, True)
        seconds, cpu_s, peak_bytes = min(measure(old, new) for _ in range(3))
        figures = [f"{old.stat().st_size / MIB:.0f}", f"{seconds:.1f}", f"{cpu_s:.1f}", f"{peak_bytes / GIB:.2f}"]
    show("diff, fastest of 3", ["each file, MiB", "seconds", "CPU seconds", "peak RAM, GiB"], [figures])
