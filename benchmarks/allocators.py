"""Need, and time a call, for every allocator: on the runtime's traces and a folder of snapshots.

Everything runs on the virtual GPU. Times are CPU time, in one native loop, once the allocator is warm; they leave out
the driver, whose calls cost nothing here. `rmm (real)` is RMM's own pool, built from its headers (`make .venv/oracle`),
and called directly.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import functools
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from scale import FEWER_LAYERS, TINY, sized
from tables import show

from alloclab.allocators import Allocator, Functions, install, load_backend
from alloclab.allocators.planned import Planned
from alloclab.devices.device import MOST_VIRTUAL_BYTES
from alloclab.devices.presets import preset, virtual_card
from alloclab.devices.units import MIB
from alloclab.experiments.api import run
from alloclab.traces.format import EVENT, Kind, Trace, TraceError
from alloclab.traces.formats.readers import read_trace
from alloclab.traces.packing.planner import make_plan
from alloclab.traces.replay import Replayer, demand_of

ALLOCATORS = ("caching", "expandable", "rmm", "arena", "remap", "planned")
REAL_RMM = "rmm (real)"
RUNTIMES = {
    "layerwise": ("chunk=128",),
    "streaming": ("runtime=streaming",),
    "concat": (
        "runtime=concat",
        "tokens=65024",
        "chunk=128",
        "num_kv_buffers=1",
        "num_gpu_blocks=0",
        "device=a100_80gb",
    ),
}
if TINY:
    RUNTIMES = {"layerwise": ("tokens=256", *FEWER_LAYERS)}
_LEAST_EVENTS = sized(200_000, tiny=2000)  # a timing; shorter traces are repeated
_TENSORS = sized(10_000, tiny=100)  # a timing through torch


def fresh_process() -> ProcessPoolExecutor:
    os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # the search for the least cap runs out of memory thousands of times
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    with fresh_process() as process:
        return process.submit(function, *args).result()


@contextlib.contextmanager
def a_process_each(names: Sequence[str]) -> Iterator[dict[str, ProcessPoolExecutor]]:
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(fresh_process()) for name in names}


def create(name: str) -> Allocator:
    if name != REAL_RMM:
        return load_backend(preset("allocator", name)["backend"])()
    sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
    from oracle import RealPool, build

    class Direct(RealPool):
        def _attach(self) -> Functions:
            library = ctypes.CDLL(str(build()))
            return Functions(library.allocate, library.deallocate)

    return Direct()


def closed_loop(trace: Trace) -> tuple[Trace, int]:
    """Only allocations and frees, with nothing left live: once to warm up, then until it is long enough to time.
    Returns that, and the number of events in one round."""
    left = trace.live_before(len(trace)).copy()
    left["kind"] = Kind.FREE
    events = np.concatenate([trace.events[trace.events["kind"] <= Kind.FREE], left])
    return Trace(np.tile(events, 1 + -(-_LEAST_EVENTS // len(events)))), len(events)


@functools.cache
def replayer_of(name: str) -> Replayer:
    return Replayer(create(name), virtual_card("rtx3090"))


@functools.lru_cache(1)
def loop_of(path: Path) -> tuple[Trace, int]:
    return closed_loop(demand_of(Trace.load(path)))


def prepare(name: str, path: Path) -> float | None:
    """Readies this process's allocator for the trace's loop, and returns its need."""
    replayer, trace = replayer_of(name), demand_of(Trace.load(path))
    allocator = replayer.allocator
    if isinstance(allocator, Planned):
        allocator.in_use = make_plan(trace)
    need = None if name == REAL_RMM else (replayer.min_budget(trace) or 0) / trace.peak_live_bytes
    if isinstance(allocator, Planned) and allocator.in_use:
        once = allocator.in_use.requests
        again = np.tile(once, len(loop_of(path)[0]) // (2 * len(once)))
        for column in ("start", "end"):
            again[column] += (np.arange(len(again)) // len(once) * len(trace)).astype(np.uint32)
        allocator.in_use = type(allocator.in_use)(again)
    return need


def time_loop(name: str, path: Path) -> float:
    """Nanoseconds for an allocation and its free."""
    loop, warm_up = loop_of(path)
    seconds = replayer_of(name).run(loop, MOST_VIRTUAL_BYTES, warm_up_events=warm_up).seconds
    return seconds / ((len(loop) - warm_up) / 2) * 1e9


def fastest_in_turns(
    processes: dict[str, ProcessPoolExecutor], rounds: int, timing: Callable[..., float], *args: Any
) -> dict[str, float]:
    """The allocators take turns, so that a machine whose speed drifts treats them alike."""
    times: dict[str, list[float]] = {name: [] for name in processes}
    for _ in range(rounds):
        for name, process in processes.items():
            times[name].append(process.submit(timing, name, *args).result())
    return {name: min(each) for name, each in times.items()}


def install_in_torch(name: str, rounds: int) -> None:
    options = {}
    if name == "planned":
        pair = np.zeros(2, EVENT)
        pair["address"], pair["bytes"], pair["kind"] = 1, MIB, (Kind.ALLOC, Kind.FREE)
        make_plan(Trace(np.tile(pair, rounds * _TENSORS))).save(Path("plan.zip"))
        options["plan"] = "plan.zip"
    install(name, device="rtx3090", **options)


def time_torch(_name: str) -> float:
    """Nanoseconds for `torch.empty` and the tensor's death."""
    import torch

    device = torch.device("cuda", 0)
    start = time.thread_time()
    for _ in range(_TENSORS):
        torch.empty(MIB, dtype=torch.uint8, device=device)
    return (time.thread_time() - start) / _TENSORS * 1e9


def gather(snapshots: Path | None, folder: Path) -> dict[str, Path]:
    paths = {}
    for label, overrides in RUNTIMES.items():
        (result,) = run("device=rtx3090", "allocator=arena", *overrides)
        paths[label] = Path(result["folder"], "trace.zip")
        print(f"{label}: {result['allocations']:,} allocations, recorded in {result['wall_s']:.1f} s")
    for path in sorted(snapshots.iterdir()) if snapshots else ():
        try:
            read_trace(path).save(paths.setdefault(path.stem, folder / f"{path.name}.zip"))
        except TraceError as error:
            paths.pop(path.stem, None)
            print(f"skipped {path.name}: {error}")
    return paths


def show_needs(needs: dict[str, dict[str, Any]]) -> None:
    def row(title: str, labels: list[str]) -> list[str]:
        return [title, *(f"{mean(needs[label][name] for label in labels):.3f}" for name in ALLOCATORS)]

    rows = [row(label, [label]) for label in needs]
    if snapshots := [label for label in needs if label not in RUNTIMES]:
        rows.append(row("mean of the snapshots", snapshots))
    show("Need (rmm is the model)", ["trace", *ALLOCATORS], rows)


def show_times(times: dict[str, dict[str, float]], torch_ns: dict[str, float]) -> None:
    names = (*ALLOCATORS, REAL_RMM)
    means = {name: mean(each[name] for each in times.values()) for name in names}
    rows = [
        [label, *(f"{ns[name]:.0f}" for name in names), f"{ns[REAL_RMM] / ns['remap']:.1f}"]
        for label, ns in (times | {"mean": means}).items()
    ]
    rows.append(["through torch.empty", *(f"{ns:.0f}" for ns in torch_ns.values()), "", ""])
    show("Nanoseconds for an allocation and its free, replay loop included", ["trace", *names, "real / remap"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--snapshots", type=lambda text: Path(text).absolute(), help="a folder of PyTorch snapshots")
    parser.add_argument("--rounds", type=int, default=sized(21, tiny=1), help="timings a cell; the fastest is kept")
    options = parser.parse_args()
    if not options.snapshots:
        print("No --snapshots folder was given, so only the runtime's traces are used.")
    needs, times = {}, {}  # by trace, then by allocator
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        paths = gather(options.snapshots, Path(scratch))
        with a_process_each((*ALLOCATORS, REAL_RMM)) as processes:
            for label, path in paths.items():
                needs[label] = {name: each.submit(prepare, name, path).result() for name, each in processes.items()}
                times[label] = fastest_in_turns(processes, options.rounds, time_loop, path)
        with a_process_each(ALLOCATORS) as processes:
            for name, each in processes.items():
                each.submit(install_in_torch, name, options.rounds).result()
            torch_ns = fastest_in_turns(processes, options.rounds, time_torch)
    show_needs(needs)
    show_times(times, torch_ns)


if __name__ == "__main__":
    main()
