"""Further trials that answer questions about one that has run. Each gets a process and a folder of its own."""

from __future__ import annotations

import functools
import json
from dataclasses import replace
from pathlib import Path

from ..devices import discover
from ..devices.device import MOST_VIRTUAL_BYTES
from .files import TRACE, Result
from .process import TrialProcess
from .spec import AllocatorSpec, TrialSpec

UNCAPPED, REPLAY = "uncapped", "replay"
_ARENA = AllocatorSpec("arena", "alloclab.allocators.arena.Arena", {})


def uncapped_twin(spec: TrialSpec) -> TrialSpec:
    """The same job, shapes only, on a virtual card that it cannot fill."""
    generation = spec.generation and replace(spec.generation, pretrained=False, prompt=None, warmup=1, repeats=0)
    changes = {"device": spec.device.unlimited(), "allocator": _ARENA, "budget_bytes": MOST_VIRTUAL_BYTES}
    return replace(spec, **changes, generation=generation, trace=True, min_budget=False, rerun_uncapped=False, notes=[])


@functools.cache
def _wait_for(spec_json: str, folder: Path) -> Result:
    return TrialProcess(TrialSpec.from_json(json.loads(spec_json)), folder).wait()


def run_uncapped(spec: TrialSpec, folder: Path) -> Result:
    """Runs the twin, once however often it is asked for. Its trace is in `folder / UNCAPPED`."""
    if not discover.can_host_virtual():
        return {"status": "unsupported", "reason": discover.why_no_virtual()}
    return _wait_for(json.dumps(uncapped_twin(spec).to_json()), folder / UNCAPPED)


def follow_up(spec: TrialSpec, folder: Path, result: Result) -> None:
    """Adds to the result."""
    trace, oom = folder / TRACE, result.get("oom", {})
    if spec.workload == "snapshot" or result["status"] not in ("ok", "oom"):
        return
    if oom and (spec.min_budget or (spec.rerun_uncapped and oom["verdict"] == "fragmentation")):
        rerun, trace = run_uncapped(spec, folder), folder / UNCAPPED / TRACE
        if rerun["status"] != "ok":
            result["notes"].append(f"the rerun without a cap ended as {rerun['status']}: {rerun['reason']}")
            return
        peak = rerun["peak_live_bytes"]
        oom["uncapped"] = {"peak_live_bytes": peak, "perfect_allocator_finishes": peak <= result["cap_bytes"]}
    if spec.min_budget and trace.exists():
        _replay(spec, trace, folder, result)


def _replay(spec: TrialSpec, trace: Path, folder: Path, result: Result) -> None:
    options = {"trace": str(trace), "card_bytes": None, "as_recorded": False}
    changes = {"device": spec.device.unlimited(), "workload": "snapshot", "options": options, "budget_bytes": None}
    replayed = TrialProcess(replace(spec, **changes, generation=None, trace=False, notes=[]), folder / REPLAY).wait()
    if replayed["status"] != "ok":
        result["notes"].append(f"the trace was not replayed: {replayed['reason']}")
        return
    fields = ["min_budget_bytes", "need"]
    if spec.device.kind == "cpu":
        fields += ["allocator", "allocator_source", "peak_reserved_bytes"]
        result["notes"].append(f"the CPU's trace was replayed through {replayed['allocator']} on the virtual GPU")
    elif replayed["allocator_source"] != result["allocator_source"]:
        result["notes"].append(f"min_budget_bytes comes from a model of {replayed['allocator']}'s policy")
    result |= {key: replayed.get(key) for key in fields}
