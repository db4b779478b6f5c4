"""After an OOM that no allocator cures: the cause, and the levers that make the job fit.

Each set of levers runs without a cap, so that its peak is known even if it does not fit. A replay under the trial's
cap then says whether it does. Where more than the trace bears on that, a whole trial has the last word.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ...devices.units import format_bytes
from ...traces.format import Trace
from ..analysis.peak import growth_of
from ..records.cure import CHANGE_RESULTS, Cure
from ..records.files import CURES, REPLAY, TRACE, UNCAPPED
from ..records.options import ScriptOptions
from ..records.result import Result, first_steps
from ..records.spec import AllocatorSpec, TrialSpec
from ..stages.context import Context, Steps
from ..stages.remedy import LOST_UNDER_A_CAP
from ..stages.replay import replay
from ..stages.uncapped import run_shared, uncapped_twin
from .causes import causes_in
from .choice import Choice, Levers, intrusion, moments_of
from .key import LEVERS

RunTrial = Callable[[Context], Steps[Result]]  # with all its stages

_MOST_RUNS = 4


def find_cures(
    context: Context, result: Result, ran: AllocatorSpec, uncapped: Result, run_trial: RunTrial
) -> Steps[None]:
    """Adds the causes to the remedy's sentence, and `cures` to the result."""
    trace = Trace.load(context.folder / UNCAPPED / TRACE)
    causes = causes_in(trace)
    result["remedy"] = ". ".join([result["remedy"], *(cause.words for cause in causes)])
    beyond_levers_bytes = sum(cause.bytes for cause in causes if not cause.yields_to_levers)
    if beyond_levers_bytes and trace.least_peak_bytes - beyond_levers_bytes <= result["cap_bytes"]:
        return
    result["cures"] = cures = []
    if not uncapped.get("steps"):
        return

    runs = _Runs(context, result, ran, run_trial)
    choice = Choice(result["cap_bytes"], {runs.own: moments_of(trace, beyond_levers_bytes)})
    runs_a_cure = 1 if _is_settled_by_replay(uncapped, trace) else 2
    while runs.left >= runs_a_cure and (levers := choice.next_levers(is_last=runs.left == runs_a_cure)):
        cures.append(cure := (yield from runs.try_levers(levers)))
        if context.interrupted or (cure["fits"] and context.one_of_many):
            break
        _learn(choice, levers - runs.own, cure, runs.folder_of(levers))
    cures.sort(key=_rank)
    if cures and cures[0]["fits"]:
        result["remedy"] += f". {_in_a_sentence(cures[0])}"


def _in_a_sentence(cure: Cure) -> str:
    allocator = f" and allocator={cure['allocator']}" if "allocator" in cure else ""
    limit = f" for the first {cure['steps']} steps" if "steps" in cure else ""
    limit += ", with doubts" if "doubts" in cure else ""
    return f"With levers={cure['levers']}{allocator} it fits{limit}, at {format_bytes(cure['peak_live_bytes'])}"


def _is_settled_by_replay(run: Result, trace: Trace) -> bool:
    """Placeholders, other ranks, growth, cuDNN's choices and managed memory can each overturn a replay's answer."""
    is_open = run.get("inexact") or run.keys() & {"world_size", "least_peak_bytes", "managed_bytes"}
    return not (is_open or growth_of(trace))


class _Runs:
    def __init__(self, context: Context, result: Result, ran: AllocatorSpec, run_trial: RunTrial) -> None:
        self._context, self._result, self._ran, self._run_trial = context, result, ran, run_trial
        self.own = frozenset(context.spec.options_as(ScriptOptions).levers)
        self.left = _MOST_RUNS

    def folder_of(self, levers: Levers) -> Path:
        return self._context.folder / CURES / _joined(levers)

    def try_levers(self, levers: Levers) -> Steps[Cure]:
        folder, twin = self.folder_of(levers), _with_levers(uncapped_twin(self._context.spec), levers)
        self.left -= 1
        run = yield from run_shared(self._context, twin, folder, f"run with {_joined(levers)}")
        used = run.get("levers", {})
        changed = frozenset(name for name, use in used.items() if use.get("changed"))
        cure = Cure(levers=_joined(changed or levers), fits=False, used=used)
        has_side_effects = any(use.get("updates_statistics") or use.get("draws_again") for use in used.values())
        cure["changes_results"] = has_side_effects or bool(changed & set(CHANGE_RESULTS))
        if run["status"] != "ok" or not (folder / TRACE).exists():
            return cure | {"levers": _joined(levers), "reason": _ending("the run", run)}
        cure.update(_figures_of(run))
        if not changed - self.own:
            return cure

        yield from self._replay(cure, run, folder)
        if not cure["fits"] or _is_settled_by_replay(run, Trace.load(folder / TRACE)):
            return cure
        if not self.left:
            return cure | {"fits": False, "reason": "it fits in a replay, and no run was left to confirm that"}
        return (yield from self._confirmed(cure, folder / "trial"))

    def _replay(self, cure: Cure, run: Result, folder: Path) -> Steps[None]:
        spec = self._context.spec
        # The job may have run out before NCCL took its buffers.
        outside_bytes = spec.device.context_bytes + run.get("outside_allocator_bytes", 0)
        cap_bytes = min(self._result["cap_bytes"], (spec.budget_bytes or spec.device.total_bytes) - outside_bytes)
        if cure["peak_live_bytes"] > cap_bytes:
            return
        others = [AllocatorSpec.named("expandable")] if self._ran.name == "caching" else []
        for allocator in [self._ran, *others]:
            limit_bytes = cap_bytes - LOST_UNDER_A_CAP.get(allocator.name, 0)
            replayed = yield from replay(self._context, folder / TRACE, allocator, folder / REPLAY, limit_bytes)
            if replayed["status"] == "ok":
                cure.update({"fits": True} if allocator is self._ran else {"fits": True, "allocator": allocator.name})
            elif replayed["status"] != "oom":
                cure["reason"] = _ending("its replay", replayed)
            if replayed["status"] != "oom":
                return
        cure["fragments"] = True

    def _confirmed(self, cure: Cure, folder: Path) -> Steps[Cure]:
        """By the trial that `levers=` would give, on a virtual card."""
        context, spec = self._context, _with_levers(self._context.spec, _levers_of(cure))
        if spec.device.kind != "virtual":
            budget_bytes = self._result["cap_bytes"] + self._result["outside_allocator_bytes"]
            device = replace(spec.device.unlimited(), total_bytes=spec.device.total_bytes)
            device = replace(device, context_bytes=spec.device.context_bytes, half_tflops=spec.device.half_tflops)
            spec = replace(spec, device=device, budget_bytes=min(budget_bytes, device.total_bytes))
        if "allocator" in cure:
            options = replace(spec.options_as(ScriptOptions), own_allocator=False)
            spec = replace(spec, allocator=AllocatorSpec.named(cure["allocator"]), options=options)
        spec = replace(spec, trace=True, min_budget=False, rerun_uncapped=False, notes=[], measured=False)
        inner = replace(context, spec=spec, folder=folder)
        inner.deadline = context.deadline
        self.left -= 1
        context.phase = f"trial with {cure['levers']}"
        trial = yield from self._run_trial(inner)
        context.hear_from(inner)
        if trial["status"] == "ok":
            cure.pop("doubts", None)
            cure.pop("steps", None)
            return cure | _figures_of(trial) | {"peak_live_bytes": trial["peak_live_bytes"]}
        if trial["status"] == "oom":
            return cure | {"fits": False}
        return cure | {"fits": False, "reason": _ending("its trial", trial)}


def _with_levers(spec: TrialSpec, levers: Levers) -> TrialSpec:
    return replace(spec, options=replace(spec.options_as(ScriptOptions), levers=_joined(levers).split("+")))


def _joined(levers: Levers) -> str:
    return "+".join(name for name in LEVERS if name in levers)


def _levers_of(cure: Cure) -> Levers:
    return frozenset(cure["levers"].split("+"))


def _ending(what: str, run: Result) -> str:
    reason = run.get("reason", "it left no trace").partition("\n")[0]
    return f"{what} ended as {run['status']}: {reason}"


def _rank(cure: Cure) -> tuple[object, ...]:
    """Those that fit, least intrusive first. Then the others, lowest first."""
    if cure["fits"]:
        return 0, cure["changes_results"], intrusion(_levers_of(cure))
    return 1, "peak_live_bytes" not in cure, cure.get("peak_live_bytes", 0)


def _figures_of(run: Result) -> Cure:
    cure = Cure(peak_live_bytes=run.get("least_peak_bytes", run["peak_live_bytes"]))
    if "est_step_s" in run:
        cure["est_step_s"] = run["est_step_s"]
    for code, doubt in zip(run.get("doubt_codes", ()), run.get("doubts", ()), strict=True):
        if code == "stopped_early" and "steps" in run:
            cure["steps"] = first_steps(run)
        else:
            cure.setdefault("doubts", []).append(doubt)
    return cure


def _learn(choice: Choice, added: Levers, cure: Cure, folder: Path) -> None:
    own = next(iter(choice.too_large))
    if "reason" in cure:
        choice.ruled_out |= (added - set().union(*choice.too_large)) or added
        return
    idle = {name for name in added if not cure["used"].get(name, {}).get("changed")}
    choice.ruled_out |= idle
    if cure["fits"]:
        choice.fitting.append(own | (added - idle))
    else:
        choice.too_large[own | (added - idle)] = moments_of(Trace.load(folder / TRACE))
