"""The stages after the measured run: the rerun without a cap, the least budget, the remedy and the cures."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ..cures.trying import RunTrial, find_cures
from ..records.files import REPLAY, TRACE, UNCAPPED
from ..records.result import Result, fields_of
from ..records.spec import AllocatorSpec, TrialSpec
from .context import Context, Steps
from .remedy import find_remedy
from .replay import replay
from .uncapped import run_uncapped

_RERUN = "rerun without a cap"
_LEAST_SHARE = 0.9  # of what the measured run asked for; a rerun with less has resumed, or taken another path


def follow_up(context: Context, result: Result, run_trial: RunTrial) -> Steps[None]:
    """Adds what they find to the measured run's result."""
    spec, trace, rerun = context.spec, context.folder / TRACE, None
    if spec.workload == "snapshot" or result["status"] not in ("ok", "oom"):
        return
    if "oom" in result:
        if spec.min_budget or spec.rerun_uncapped:
            rerun = yield from _rerun(context, result)
        if not rerun:
            return
        trace = context.folder / UNCAPPED / TRACE
    if not trace.exists():
        return
    ran = _allocator_that_ran(spec, result)
    if spec.min_budget:
        yield from _search(context, trace, ran, result)
    if rerun and spec.rerun_uncapped and "card_bytes" in result["oom"] and not context.interrupted:
        remedy = yield from find_remedy(context, result, ran, rerun)
        if remedy:
            result["remedy"] = remedy.words
        if remedy and not remedy.finishes and spec.workload == "script":
            yield from find_cures(context, result, ran, rerun, run_trial)


def _rerun(context: Context, result: Result) -> Steps[Result | None]:
    """Its result, if it shows the whole job."""
    oom = result["oom"]
    rerun = yield from run_uncapped(context, _RERUN)
    if "dry_run_s" not in result:  # or it is the same run, and has had its say
        context.hear(_RERUN, rerun)
    if rerun["status"] != "ok":
        context.notes.append(f"the {_RERUN} ended as {rerun['status']}: {rerun['reason']}")
        return None
    peak = rerun.get("peak_live_bytes", 0)
    if peak < _LEAST_SHARE * (oom.get("live_bytes", 0) + oom.get("requested_bytes", 0)):
        context.notes.append(f"the {_RERUN} never made the request that failed, so it is not the same job")
        return None
    peak = rerun.get("least_peak_bytes", peak)
    oom["uncapped"] = {"peak_live_bytes": peak, "perfect_allocator_finishes": peak <= result["cap_bytes"]}
    if "est_step_s" in rerun:
        oom["uncapped"]["est_step_s"] = rerun["est_step_s"]
    return rerun


def _search(context: Context, trace: Path, allocator: AllocatorSpec, result: Result) -> Steps[None]:
    replayed = yield from replay(context, trace, allocator, context.folder / REPLAY)
    if replayed["status"] != "ok":
        context.notes.append(f"the search for the least budget ended as {replayed['status']}: {replayed['reason']}")
        return
    fields = ["min_budget_bytes", "need"]
    if context.spec.device.kind == "cpu":
        fields += ["allocator", "allocator_source", "peak_reserved_bytes"]
        context.notes.append(f"the CPU's trace was replayed through {replayed['allocator']} on the virtual GPU")
    elif replayed["allocator_source"] != result.get("allocator_source", replayed["allocator_source"]):
        context.notes.append(f"min_budget_bytes comes from a model of {replayed['allocator']}'s policy")
    result.update(fields_of({key: replayed.get(key) for key in fields}))


def _allocator_that_ran(spec: TrialSpec, result: Result) -> AllocatorSpec:
    """A script may have chosen its own."""
    if "allocator_options" not in result:
        return spec.allocator
    return replace(AllocatorSpec.named(result["allocator"]), options=result["allocator_options"])
