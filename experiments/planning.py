"""Gets the planned allocator its plan: from a file, from the cache, or from a dry run on the virtual GPU."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

from ..allocators import Allocator
from ..allocators.plan import Plan, PlanError
from ..allocators.planned import Planned
from ..traces.format import Trace
from .errors import Unsupported
from .files import PLAN, TRACE, Result
from .fingerprint import spec_fingerprint
from .follow_up import UNCAPPED, run_uncapped, uncapped_twin
from .spec import TrialSpec


def _cached_at(spec: TrialSpec) -> Path:
    twin = uncapped_twin(spec)
    if spec.workload == "snapshot":  # its budget makes no difference to the plan
        twin = replace(twin, options={"trace": spec.options["trace"]})
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return root / "alloclab" / "plans" / f"{spec_fingerprint(twin)}.zip"


def supply_plan(allocator: Allocator, spec: TrialSpec, folder: Path, demand: Trace | None = None) -> Result:
    """Returns fields of the result. `demand` is the trace to plan for, where there is one already."""
    if not isinstance(allocator, Planned):
        return {}
    fields: Result = {"plan_source": "file"}
    cached = _cached_at(spec)
    if allocator.in_use is None and allocator.cache:
        with contextlib.suppress(PlanError):  # absent or damaged: plan again
            allocator.in_use, fields = Plan.load(cached), {"plan_source": "cache"}
    if allocator.in_use is not None:
        allocator.in_use.save(folder / PLAN)
        return fields

    from ..traces.planner import make_plan

    fields = {"plan_source": "dry run" if demand is None else "trace"}
    if demand is None:
        dry = run_uncapped(spec, folder)
        if dry["status"] != "ok" or not (folder / UNCAPPED / TRACE).exists():
            reason = dry.get("reason", "it left no trace")
            problem = Unsupported if dry["status"] == "unsupported" else RuntimeError
            raise problem(f"the dry run for allocator=planned did not finish: {reason}")
        demand, fields["dry_run_s"] = Trace.load(folder / UNCAPPED / TRACE), dry["wall_s"]
    start = time.monotonic()
    allocator.in_use = make_plan(demand)
    fields["planning_s"] = round(time.monotonic() - start, 3)
    allocator.in_use.save(folder / PLAN)
    if allocator.cache:
        with contextlib.suppress(OSError):  # a read-only home costs only time
            cached.parent.mkdir(parents=True, exist_ok=True)
            os.replace(shutil.copy(folder / PLAN, cached.with_suffix(f".{os.getpid()}")), cached)
    return fields
