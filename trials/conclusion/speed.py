"""What follows from a run's estimated times: samples a second, the whole job's cost, and their typical error."""

from __future__ import annotations

from dataclasses import replace

from ..findings.leaps import Patience
from ..findings.times import AboutTime, SlowFallback
from ..findings.unseen import Refused
from ..records.result import Figures, cards_of
from ..run import Run
from .one_run import status_of

# The mean error beside real cards, as a share. docs/design/timing.md has the jobs.
TYPICAL_ERRORS = {"card": 0.12, "host": 0.15, "several cards": 0.16, "runtime": 0.06, "rounded": 0.5}
_HOUR_S = 3600


def with_speed(run: Run, price: float | None) -> Run:
    figures, fits = run.figures.copy(), status_of(run) == "ok"
    if fits and "est_prefill_s" in figures:
        figures.update(_of_generation(figures))
    elif fits and "samples_per_step" in figures:
        figures["est_samples_per_s"] = figures["samples_per_step"] / figures["est_step_s"]
    if not (fits and _came_to_its_end(run)):
        figures.pop("est_total_s", None)
    findings = [each for each in run.findings if not isinstance(each, AboutTime)]
    if fits and figures.keys() & {"est_step_s", "est_prefill_s", "est_total_s"}:
        figures["est_error"] = TYPICAL_ERRORS[_kind_of(figures)]
        findings = [*run.findings, *(SlowFallback(*each.slower) for each in run.findings if each.slower)]
    if price is not None:
        figures["price"] = price
        if "est_total_s" in figures:
            figures["est_cost"] = figures["est_total_s"] / _HOUR_S * cards_of(figures) * price
    return replace(run, figures=figures, findings=tuple(findings))


def estimated(error: float | None) -> str:
    """The word beside an estimated time. A result of an earlier release has no typical error."""
    return f"estimated ±{error:.0%}" if error else "estimated"


def _came_to_its_end(run: Run) -> bool:
    """A job that goes on after a refused connection has the length that it had."""
    findings = (each for each in run.findings if not isinstance(each, Refused))
    return not any(each.cuts_short or isinstance(each, Patience) for each in findings)


def _of_generation(figures: Figures) -> Figures:
    """A sample is one prompt with its answer, whose first token comes from the prefill."""
    new_tokens = figures.get("new_tokens", 1)
    total_s = figures["est_prefill_s"] + (new_tokens - 1) * figures.get("est_decode_s_per_token", 0)
    if not total_s or "tokens" not in figures:
        return Figures()
    rate = figures.get("batch", 1) / total_s
    return Figures(est_total_s=total_s, est_samples_per_s=rate, sample_shape=[figures["tokens"], new_tokens])


def _kind_of(figures: Figures) -> str:
    if "lossy" in figures:
        return "rounded"
    if figures.get("workload") == "inference" and figures.get("layer_code") != "transformers":
        return "runtime"
    if cards_of(figures) > 1:
        return "several cards"
    if "est_prefill_s" in figures:  # transformers decodes at the host's pace
        return "host" if figures.get("est_total_s", 0) > 2 * figures["est_prefill_s"] else "card"
    return "host" if 2 * figures.get("est_host_wait_s", 0) > figures.get("est_step_s", 0) else "card"
