"""The measured run, and before it whatever the planned allocator needs: a cached plan, or an uncapped run."""

from __future__ import annotations

import shutil
from dataclasses import replace

from ...allocators import AllocatorError
from ...allocators.planned import Planned
from ..conclusion import is_decided, status_of
from ..conclusion.one_run import heard_from
from ..findings.replayed import StalePlan
from ..records.files import LOG, PLAN, UNCAPPED
from ..records.fingerprint import spec_fingerprint
from ..records.spec import TrialSpec
from ..run import STOPPED_BY_USER, Ending, How, Purpose, Run
from .context import Context, Steps
from .plan_cache import CachedPlan
from .ranks import run_ranks
from .uncapped import run_uncapped, without_a_cap

_LEAST_HIT_RATE = 0.9  # below it a plan is for another job: the script's data or config has changed


def measure(context: Context, purpose: Purpose = Purpose.MEASURED) -> Steps[Run]:
    if (planned := _needs_plan(context.spec)) is None:
        return (yield from run_ranks(context, purpose))
    cached, findings = _cached_plan(context.spec) if planned.cache else None, []
    if cached and cached.copy_to(context.folder):
        context.log("a cached plan is used")
        run = yield from run_ranks(context, purpose)
        if not is_decided(run) or _plan_held(run):
            return run
        findings.append(stale := StalePlan(run.figures["plan_hit_rate"]))
        context.log(stale.sentence())
        cached.forget()
        (context.folder / PLAN).unlink()
    run = yield from _with_a_new_plan(context, purpose)
    if cached and (context.folder / PLAN).exists() and _plan_held(run):
        cached.keep_from(context.folder)
    return run.with_findings(*findings)


def _with_a_new_plan(context: Context, purpose: Purpose) -> Steps[Run]:
    if context.spec.kind.is_recording:  # which is planned for as it is
        return (yield from run_ranks(context, purpose))
    uncapped = yield from run_uncapped(context)
    if status_of(uncapped) == "ok" and uncapped.trace:
        run = (yield from run_ranks(context, purpose)).with_figures({"dry_run_s": uncapped.figures["wall_s"]})
    else:
        run = replace(_without_a_plan(context, uncapped), purpose=purpose)
    return run.with_findings(*heard_from(uncapped))


def _needs_plan(spec: TrialSpec) -> Planned | None:
    if spec.device.kind == "cpu":
        return None
    try:
        allocator = spec.allocator.create()
    except (AllocatorError, ValueError):  # the worker meets the same error, and reports it
        return None
    return allocator if isinstance(allocator, Planned) and allocator.in_use is None else None


def _cached_plan(spec: TrialSpec) -> CachedPlan | None:
    if spec.job and not spec.guards_files:
        return None  # only a run shows that a plan is stale, and one that really writes cannot be repeated
    return CachedPlan(spec_fingerprint(without_a_cap(spec), for_plan=True), has_inputs=spec.job is not None)


def _plan_held(run: Run) -> bool:
    return run.figures.get("plan_hit_rate", 1) >= _LEAST_HIT_RATE


def _without_a_plan(context: Context, uncapped: Run) -> Run:
    how = uncapped.ending.how if uncapped.ending.how in (How.REFUSED, How.TIMED_OUT) else How.FAILED
    reason = f"the uncapped run for allocator=planned did not finish: {uncapped.ending.reason or 'it left no trace'}"
    if (log := context.folder / UNCAPPED / LOG).exists():
        shutil.copyfile(log, context.folder / LOG)
    ending = STOPPED_BY_USER if context.interrupted else Ending(how, reason)
    return Run(ending, context.spec.first_figures(), guesses=uncapped.guesses, suspect=uncapped.suspect)
