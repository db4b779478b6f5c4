"""After an OOM that no allocator cures: the levers that make the job fit.

Each set of levers runs without a cap, so that its peak is known even if it does not fit. A replay under the trial's
cap then says whether it does. Where more than the trace bears on that, a whole trial has the last word. If that is
known beforehand, the trial comes first, since one that fits makes the rest needless.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ...probe.levers import ALL_LEVERS
from ...traces.format import Trace
from ..analysis.peak import growth_of
from ..conclusion import Conclusion, conclude, status_of
from ..records.cure import Cure
from ..records.figures import LOST_UNDER_A_CAP
from ..records.files import CURES, REPLAY, TRACE
from ..records.result import Figures
from ..records.spec import AllocatorSpec, TrialSpec
from ..run import Purpose, Run
from ..stages.context import Context, Steps
from ..stages.replay import replay
from ..stages.uncapped import run_shared, without_a_cap
from .choice import Choice, Levers, Moment, as_names, as_set, intrusion, moments_of, moments_of_inference

RunTrial = Callable[[Context], Steps[Conclusion]]  # with all its stages

_MOST_RUNS = 4
_OFFLOADING_LIBRARIES = {"diffusers", "transformers"}
_WORTH_MORE_RUNS = {"fused_loss", "micro_batch"}  # few jobs can use them, and they are often the fastest cure


def try_levers(
    context: Context, measured: Run, uncapped: Run, beyond_levers_bytes: int, run_trial: RunTrial
) -> Steps[list[Cure]]:
    """Best first."""
    trains = bool(uncapped.figures.get("steps"))
    if not (uncapped.trace and (trains or uncapped.figures.get("versions", {}).keys() & _OFFLOADING_LIBRARIES)):
        return []
    trace, runs, cures = Trace.load(uncapped.trace), _Runs(context, measured, run_trial), []
    moments = moments_of if trains else moments_of_inference
    first = moments_of(trace, beyond_levers_bytes) if trains else moments_of_inference(trace)
    choice = Choice(measured.figures["cap_bytes"], {runs.own: first})
    choice.batch = uncapped.figures.get("divisible_batch", 1)
    runs_a_cure = 1 if _is_settled_by_replay(uncapped, trace) else 2
    runs.left += runs_a_cure * len(_WORTH_MORE_RUNS.intersection(choice.usable()))
    while runs.left >= runs_a_cure and (levers := choice.next_levers(is_last=runs.left == runs_a_cure)):
        context.log(f"trying levers={_joined(levers)}")
        cure = (yield from runs.try_at_once(levers)) if runs_a_cure > 1 else None
        if context.interrupted and not cure:
            break
        cures.append(cure := cure or (yield from runs.try_set(levers)))
        context.log(f"levers={cure['levers']} is {'' if cure['fits'] else 'not '}enough")
        if context.interrupted or (cure["fits"] and context.one_of_many):
            break
        _learn(choice, levers - runs.own, cure, runs.folder_of(levers), moments)
    return sorted(cures, key=rank_of)


def _is_settled_by_replay(run: Run, trace: Trace) -> bool:
    """Placeholders, other cards, growth, cuDNN's choices and managed memory can each overturn a replay's answer."""
    is_inexact = conclude(None, [run]).sentences("inexact")
    is_open = is_inexact or run.figures.keys() & {"world_size", "card_peaks", "least_peak_bytes", "managed_bytes"}
    return not (is_open or growth_of(trace))


class _Runs:
    def __init__(self, context: Context, measured: Run, run_trial: RunTrial) -> None:
        self._context, self._measured, self._run_trial = context, measured.figures, run_trial
        self.own = as_set(context.spec.job.levers if context.spec.job else ())
        self.left = _MOST_RUNS

    def folder_of(self, levers: Levers) -> Path:
        return self._context.folder / CURES / _joined(levers)

    def try_at_once(self, levers: Levers) -> Steps[Cure | None]:
        """None unless it fits as it is, or took steps that the levers did not change."""
        trial = yield from self._trial_with(levers, None, self.folder_of(levers) / "trial")
        is_idle = not _changed_in(trial.figures) - self.own
        if is_idle and trial.figures.get("steps") and trial.is_decided:
            self.left -= 1
            return _as_used(levers, trial.figures) | Cure(peak_live_bytes=trial.figures["peak_live_bytes"])
        if is_idle or not trial.fits:
            return None
        self.left -= 2
        return _as_used(levers, trial.figures) | _of_a_fitting(trial)

    def try_set(self, levers: Levers) -> Steps[Cure]:
        folder, spec = self.folder_of(levers), without_a_cap(_with_levers(self._context.spec, levers))
        self.left -= 1
        run = yield from run_shared(self._context.of(spec, folder), Purpose.LEVERS)
        cure = _as_used(levers, run.figures)
        conclusion = conclude(spec, [run])
        if not (conclusion.fits and run.trace):
            return cure | {"levers": _joined(levers), "reason": _ending("the run", conclusion)}
        cure.update(_figures_of(conclusion, run.least_peak_bytes))
        if _changed_in(run.figures) - self.own:
            cure.update((yield from self._replayed(run, run.trace)))
        if not cure["fits"] or _is_settled_by_replay(run, Trace.load(run.trace)):
            return cure | conclusion.to_cure()
        if self.left:
            return (yield from self._confirmed(cure, conclusion, folder / "trial"))
        unconfirmed = "it fits in a replay, and no run was left to confirm that"
        return cure | conclusion.to_cure() | {"fits": False, "reason": unconfirmed}

    def _replayed(self, run: Run, trace: Path) -> Steps[Cure]:
        spec = self._context.spec
        # The job may have run out before NCCL took its buffers.
        outside_bytes = spec.device.context_bytes + run.figures.get("outside_allocator_bytes", 0)
        cap_bytes = min(self._measured["cap_bytes"], (spec.budget_bytes or spec.device.total_bytes) - outside_bytes)
        if run.least_peak_bytes > cap_bytes:
            return {}
        ran = spec.allocator_of(self._measured)
        for allocator in [ran, AllocatorSpec.named("expandable")] if ran.name == "caching" else [ran]:
            limit_bytes = cap_bytes - LOST_UNDER_A_CAP.get(allocator.name, 0)
            replayed = yield from replay(self._context, trace, allocator, trace.parent / REPLAY, limit_bytes)
            if status_of(replayed) == "ok":
                return {"fits": True} if allocator is ran else {"fits": True, "allocator": allocator.name}
            if status_of(replayed) != "oom":
                return {"reason": _ending("its replay", conclude(None, [replayed]))}
        return {"fragments": True}

    def _confirmed(self, cure: Cure, uncapped: Conclusion, folder: Path) -> Steps[Cure]:
        self.left -= 1
        trial = yield from self._trial_with(_levers_of(cure), cure.get("allocator"), folder)
        if trial.fits:
            return cure | _of_a_fitting(trial)
        cure = cure | uncapped.to_cure() | {"fits": False}
        return cure if trial.is_decided else cure | {"reason": _ending("its trial", trial)}

    def _trial_with(self, levers: Levers, allocator: str | None, folder: Path) -> Steps[Conclusion]:
        """The one that `levers=` would give, on a virtual card."""
        spec = _with_levers(self._context.spec.aside(trace=True), levers)
        if spec.device.kind != "virtual":
            budget_bytes = self._measured["cap_bytes"] + self._measured["outside_allocator_bytes"]
            device = replace(spec.device.unlimited(), total_bytes=spec.device.total_bytes)
            device = replace(device, context_bytes=spec.device.context_bytes, half_tflops=spec.device.half_tflops)
            spec = replace(spec, device=device, budget_bytes=min(budget_bytes, device.total_bytes))
        if allocator:
            spec = replace(spec.with_job(own_allocator=False), allocator=AllocatorSpec.named(allocator))
        return (yield from self._run_trial(self._context.of(spec, folder)))


def _changed_in(figures: Figures) -> Levers:
    return as_set(name for name, use in figures.get("levers", {}).items() if use.get("changed"))


def _as_used(levers: Levers, figures: Figures) -> Cure:
    used, changed = figures.get("levers", {}), _changed_in(figures)
    has_side_effects = any(ALL_LEVERS[name].side_effect_of(use) for name, use in used.items())
    changes_results = has_side_effects or any(ALL_LEVERS[name].changes_results for name in changed)
    return Cure(levers=_joined(changed or levers), fits=False, used=used, changes_results=changes_results)


def _of_a_fitting(trial: Conclusion) -> Cure:
    return _figures_of(trial, trial.figures["peak_live_bytes"]) | trial.to_cure() | {"fits": True}


def _with_levers(spec: TrialSpec, levers: Levers) -> TrialSpec:
    return spec.with_job(levers=as_names(levers))


def _joined(levers: Levers) -> str:
    return "+".join(as_names(levers))


def _levers_of(cure: Cure) -> Levers:
    return as_set(cure["levers"].split("+"))


def _ending(what: str, conclusion: Conclusion) -> str:
    reason = conclusion.reason.partition("\n")[0] or "it left no trace"
    return f"{what} ended as {conclusion.status}: {reason}"


def rank_of(cure: Cure) -> tuple[object, ...]:
    """Those that fit, exact ones first and each kind fastest first. Then the others, lowest first."""
    if cure["fits"]:
        return (
            0,
            cure["changes_results"],
            cure.get("est_step_s", cure.get("est_total_s", math.inf)),
            intrusion(_levers_of(cure)),
        )
    return 1, "peak_live_bytes" not in cure, cure.get("peak_live_bytes", 0)


def _figures_of(conclusion: Conclusion, peak_bytes: int) -> Cure:
    cure = Cure(peak_live_bytes=peak_bytes)
    for key in ("est_step_s" if "steps" in conclusion.figures else "est_total_s", "est_error"):
        if key in conclusion.figures:
            cure[key] = conclusion.figures[key]
    return cure


def _learn(choice: Choice, added: Levers, cure: Cure, folder: Path, moments: Callable[[Trace], list[Moment]]) -> None:
    own = next(iter(choice.too_large))
    if "reason" in cure:
        choice.ruled_out |= (added - set().union(*choice.too_large)) or added
        return
    idle = added - _changed_in(Figures(levers=cure["used"]))
    choice.ruled_out |= idle
    if cure["fits"]:
        choice.fitting.append(own | (added - idle))
    elif added - idle:
        choice.too_large[own | (added - idle)] = moments(Trace.load(folder / TRACE))
