"""The measured run, and before it whatever the planned allocator needs: a cached plan, or a dry run."""

from __future__ import annotations

from dataclasses import replace

from ...allocators import AllocatorError
from ...allocators.planned import Planned
from ..records.files import LOG, PLAN, TRACE, UNCAPPED
from ..records.fingerprint import spec_fingerprint
from ..records.options import SnapshotOptions
from ..records.result import Result, fields_of
from ..records.spec import INTERRUPTED, TrialSpec
from .context import Context, Steps
from .plan_cache import CachedPlan
from .ranks import run_ranks
from .uncapped import run_uncapped, uncapped_twin

_LEAST_HIT_RATE = 0.9  # below it a plan is for another job: the script's data or config has changed


def measure(context: Context) -> Steps[Result]:
    spec, folder = context.spec, context.folder
    planned = _needs_plan(spec)
    if planned is None:
        return (yield from _run(context))
    cached = _cached_plan(spec) if planned.cache else None
    if cached and cached.copy_to(folder):
        result = yield from _run(context)
        if result["status"] not in ("ok", "oom") or _plan_held(result):
            return result
        context.notes.append(f"the cached plan served {result['plan_hit_rate']:.0%} of requests, so it was made again")
        cached.forget()
        (folder / PLAN).unlink()

    of_dry_run = Result()
    if spec.workload != "snapshot":  # a recording is its own dry run
        dry = yield from run_uncapped(context, "dry run")
        context.hear("dry run", dry)
        if dry["status"] != "ok" or not (folder / UNCAPPED / TRACE).exists():
            return _without_dry_run(context, dry)
        of_dry_run["dry_run_s"] = dry["wall_s"]
    result = yield from _run(context)
    if cached and (folder / PLAN).exists() and _plan_held(result):
        cached.keep_from(folder)
    return result | of_dry_run


def _run(context: Context) -> Steps[Result]:
    return (yield from run_ranks(context, context.spec, context.folder))


def _needs_plan(spec: TrialSpec) -> Planned | None:
    if spec.device.kind == "cpu":
        return None
    try:
        allocator = spec.allocator.create()
    except (AllocatorError, ValueError):  # the worker meets the same error, and reports it
        return None
    return allocator if isinstance(allocator, Planned) and allocator.in_use is None else None


def _cached_plan(spec: TrialSpec) -> CachedPlan | None:
    if spec.workload == "script" and not spec.guards_files:
        return None  # only a run shows that a plan is stale, and one that really writes cannot be repeated
    twin = uncapped_twin(spec)
    if isinstance(spec.options, SnapshotOptions):  # its budget makes no difference to the plan
        twin = replace(twin, options=SnapshotOptions(spec.options.trace))
    return CachedPlan(spec_fingerprint(twin), has_inputs=spec.workload == "script")


def _plan_held(result: Result) -> bool:
    return result.get("plan_hit_rate", 1) >= _LEAST_HIT_RATE


def _without_dry_run(context: Context, dry: Result) -> Result:
    status = dry["status"] if dry["status"] in ("unsupported", "timeout") else "failed"
    reason = f"the dry run for allocator=planned did not finish: {dry.get('reason', 'it left no trace')}"
    if (log := context.folder / UNCAPPED / LOG).exists():
        (context.folder / LOG).write_bytes(log.read_bytes())
    of_placeholders = fields_of({key: dry.get(key) for key in ("guesses", "suspect")})
    return (
        context.spec.first_fields()
        | of_placeholders
        | {"status": status, "reason": INTERRUPTED if context.interrupted else reason}
    )
