"""How large the planner's plans are and what making them costs: the tables of docs/design/planner.md.

Each trace is planned in a fresh process on the CPU. It exits with 1 if a trace of a million events misses the target.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from scale import FEWER_LAYERS, sized
from tables import show

from alloclab.devices.device import PAGE_BYTES
from alloclab.devices.units import GIB, KIB, MIB
from alloclab.traces.format import Trace
from alloclab.traces.packing.planner import make_plan
from alloclab.traces.replay import demand_of

TESTS = Path(__file__).resolve().parent.parent / "tests"
TARGET_CPU_S, TARGET_HOST_BYTES = 30, GIB  # for a million events
GROWING_CACHE = ("workload=transformers", f"tokens={sized(16384, tiny=1024)}", "device=a100_80gb", "allocator=arena")
FEWER = sized(1, tiny=100)  # events, in the made-up traces


@dataclass(frozen=True)
class Figures:
    events: int
    peak_live_bytes: int
    plan_bytes: int
    cpu_s: float  # of all threads, the plan's validation included
    host_bytes: int  # the most that the process held, Python and the trace included

    @property
    def meets_target(self) -> bool:
        return self.cpu_s < TARGET_CPU_S and self.host_bytes < TARGET_HOST_BYTES

    def cells(self) -> list[str]:
        extra_pages = _pages(self.plan_bytes) - _pages(self.peak_live_bytes)
        sizes = [f"{self.plan_bytes / self.peak_live_bytes:.4f}", f"{extra_pages:,}"]
        return [f"{self.events:,}", *sizes, f"{self.cpu_s:.1f}", f"{self.host_bytes / MIB:.0f}"]


def _pages(size_bytes: int) -> int:
    return (size_bytes + PAGE_BYTES - 1) // PAGE_BYTES


def measure(path: Path) -> Figures:
    trace = demand_of(Trace.load(path))
    start = time.process_time()
    plan = make_plan(trace)
    cpu_s = time.process_time() - start
    (most_kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())  # getrusage counts the parent
    return Figures(len(trace), trace.peak_live_bytes, plan.size_bytes, cpu_s, int(most_kib) * KIB)


def report(title: str, paths: dict[str, Path]) -> dict[str, Figures]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        figures = dict(zip(paths, pool.map(measure, paths.values()), strict=True))
    columns = ["trace", "events", "plan / peak live", "extra pages", "CPU, s", "host RAM, MiB"]
    show(title, columns, [[label, *each.cells()] for label, each in figures.items()])
    return figures


def recorded_traces(snapshots: Path | None, folder: Path) -> dict[str, Path]:
    # Imported here so that the processes that are measured do not hold Hydra.
    from allocators import gather
    from alloclab.experiments.api import run

    (result,) = run(*GROWING_CACHE, "chunk=1024", *FEWER_LAYERS)
    kept = {path.stem: path for path in sorted(TESTS.glob(sized("recorded/*.zip", tiny="recorded/vit*.zip")))}
    return {"transformers": Path(result["folder"], "trace.zip"), **kept, **gather(snapshots, folder)}


def million_event_traces(folder: Path) -> dict[str, Path]:
    sys.path.append(str(TESTS))
    import synthetic

    requests = {
        "equal training steps": synthetic.training_requests(steps=1042 // FEWER, layers=120),
        "training steps of varying length": synthetic.varying_steps(steps=139 // FEWER, layers=900),
        "equal layers that overlap": synthetic.rebinding_layers(27_800 // FEWER),
        "a cache that grows by a token": synthetic.growing_cache(10_420 // FEWER),
        "random, in short bursts": synthetic.random_requests(0, 1_000_000 // FEWER, most_live=4),
        "random, 60 live": synthetic.random_requests(0, 1_000_000 // FEWER, most_live=120),
        "random, 5,000 live": synthetic.random_requests(0, 1_000_000 // FEWER, most_live=10_000),
    }
    paths = {label: folder / f"million_{number}.zip" for number, label in enumerate(requests)}
    for label, steps in requests.items():
        synthetic.trace_of(steps).save(paths[label])
    return paths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--snapshots", type=lambda text: Path(text).absolute(), help="a folder of PyTorch snapshots")
    parser.add_argument("--only", choices=("recorded", "million"), help="one of the two tables")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        if options.only != "million":
            report("Recorded traces", recorded_traces(options.snapshots, Path(scratch)))
        if options.only == "recorded":
            return
        figures = report("Made-up traces of a million events", million_event_traces(Path(scratch)))
    target = f"the target of {TARGET_CPU_S} s and {TARGET_HOST_BYTES // GIB} GiB"
    if missed := [label for label, each in figures.items() if not each.meets_target]:
        sys.exit(f"\nThese miss {target}: {'; '.join(missed)}")
    print(f"\nAll meet {target}.")


if __name__ == "__main__":
    main()
