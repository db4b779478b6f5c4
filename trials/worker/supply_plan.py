"""Gets the planned allocator its plan, from what the parent left in the trial's folder."""

from __future__ import annotations

import time
from pathlib import Path

from ...allocators import Allocator
from ...allocators.plan import Plan
from ...allocators.planned import Planned
from ...traces.format import Trace
from ...traces.formats.private_pools import with_pools_held
from ..records.files import PLAN, TRACE, UNCAPPED
from ..records.result import Figures
from ..records.spec import TrialSpec


def supply_plan(allocator: Allocator, spec: TrialSpec, folder: Path, demand: Trace | None = None) -> Figures:
    """`demand` is the trace to plan for; without one it is the uncapped run's."""
    if not isinstance(allocator, Planned):
        return {}
    if allocator.in_use is not None:
        allocator.in_use.save(folder / PLAN)
        return {"plan_source": "file"}
    if (folder / PLAN).exists():
        allocator.in_use = Plan.load(folder / PLAN)
        return {"plan_source": "cache"}

    from ...traces.packing.planner import make_plan

    source = "dry run" if demand is None else "trace"
    if demand is None:
        demand = Trace.load(folder / UNCAPPED / TRACE)
    start = time.monotonic()
    allocator.in_use = make_plan(with_pools_held(demand, whole=source == "dry run"))
    planning_s = round(time.monotonic() - start, 3)
    allocator.in_use.save(folder / PLAN)
    return {"plan_source": source, "planning_s": planning_s}
