"""From all of a trial's runs to its conclusion."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...traces.oom_record import OomRecord, Uncapped
from ..findings.base import Finding
from ..findings.replayed import AnotherJob, CpuTraceReplayed, InUncappedRun, ModelledReplay
from ..findings.settings import Setting
from ..findings.unseen import UnclearMessage
from ..records.result import figures_of
from ..records.spec import TrialSpec
from ..run import How, Purpose, Run
from . import guesses
from .host import within_host_memory
from .luck import with_usual_luck
from .one_run import heard_from, is_decided, status_of, unfinished, weighed
from .record import Conclusion
from .speed import with_speed

_LEAST_SHARE = 0.9  # of what the measured run asked for; an uncapped run with less has resumed, or taken another path


def conclude(spec: TrialSpec | None, runs: Sequence[Run]) -> Conclusion:
    """The first run is the one in question, and the others came after it. There is no spec if it was refused."""
    run, later = runs[0], {each.purpose: each for each in runs[1:]}
    if usual := later.get(Purpose.USUAL_LUCK):
        run = with_usual_luck(run, usual)
    if retry := later.get(Purpose.OTHER_ANSWER):
        run = _with_other_answer(run, retry)
    if run.purpose in (Purpose.MEASURED, Purpose.USUAL_LUCK, Purpose.OTHER_ANSWER):
        of_values = guesses.of_values(run, later.get(Purpose.OTHER_SIDE))
        of_routing = guesses.of_routing(run, later.get(Purpose.WORST_ROUTING))
        run = run.with_findings(*filter(None, [of_values, of_routing]))
    if uncapped := later.get(Purpose.UNCAPPED):
        run = _with_uncapped(run, uncapped)
    if search := later.get(Purpose.LEAST_CAP):
        run = _with_least_cap(run, search)
    if cure := later.get(Purpose.CURE):
        run = run.with_figures(cure.figures).with_findings(*cure.findings)
    if run.ending.oom and "caveats" in run.ending.oom:
        run = _with_caveats(run, run.ending.oom.copy())
    run = within_host_memory(run, spec and spec.host_memory_bytes)
    run = with_speed(run, spec and spec.device.price)

    status, figures = status_of(run), run.figures.copy()
    findings = [*map(Setting, spec.notes if spec else ()), *run.findings]
    known = {remark.sentence for remark in weighed(findings, status)}
    news = [each for each in findings if not (isinstance(each, InUncappedRun) and each.text in known)]
    if status == "ok" and "steps" in figures and not any(each.cuts_short for each in findings):
        figures["seen"] = [*figures.get("seen", ()), "end"]
    reason = "" if status == "ok" else run.ending.reason
    return Conclusion(status, figures, tuple(weighed(news, status)), reason, run.ending.oom)


def _with_caveats(run: Run, oom: OomRecord) -> Run:
    oom["doubts"] = oom.pop("caveats")
    return replace(run, ending=run.ending._replace(oom=oom)).with_findings(*map(UnclearMessage, oom["doubts"]))


def _with_other_answer(first: Run, retry: Run) -> Run:
    if is_decided(retry) or retry.ending.how is How.INTERRUPTED:
        return retry
    if why := guesses.why_unsupported(first, retry):
        return replace(first, ending=first.ending._replace(how=How.REFUSED, reason=why))
    return first


def why_not_whole(measured: Run, uncapped: Run) -> Finding | None:
    """None if the uncapped run shows the whole of the job that ran out of memory."""
    if status_of(uncapped) != "ok":
        return unfinished(uncapped)
    oom = measured.ending.oom or {}
    asked_bytes = oom.get("live_bytes", 0) + oom.get("requested_bytes", 0)
    return AnotherJob() if uncapped.figures.get("peak_live_bytes", 0) < _LEAST_SHARE * asked_bytes else None


def _with_uncapped(run: Run, uncapped: Run) -> Run:
    run = run.with_findings(*heard_from(uncapped))
    if why := why_not_whole(run, uncapped):
        return run.with_findings(why)
    peak_bytes = uncapped.least_peak_bytes
    whole = Uncapped(peak_live_bytes=peak_bytes, perfect_allocator_finishes=peak_bytes <= run.figures["cap_bytes"])
    if "est_step_s" in uncapped.figures:
        whole["est_step_s"] = uncapped.figures["est_step_s"]
    if "steps" not in uncapped.figures and "est_total_s" in uncapped.figures:
        whole["est_total_s"] = uncapped.figures["est_total_s"]
    return replace(run, ending=run.ending._replace(oom={**(run.ending.oom or {}), "uncapped": whole}))


def _with_least_cap(run: Run, search: Run) -> Run:
    if status_of(search) != "ok":
        return run.with_findings(unfinished(search))
    keys, replayed = ["min_budget_bytes", "need"], search.figures
    if run.figures["device_kind"] == "cpu":
        keys += ["allocator", "allocator_source", "peak_reserved_bytes"]
        run = run.with_findings(CpuTraceReplayed(replayed["allocator"]))
    elif replayed["allocator_source"] != run.figures.get("allocator_source", replayed["allocator_source"]):
        run = run.with_findings(ModelledReplay(replayed["allocator"]))
    return run.with_figures(figures_of({key: replayed.get(key) for key in keys}))
