"""After an OOM: the cheapest change that makes the job fit. Allocators come first, then settings, then levers."""

from __future__ import annotations

from ...devices.units import format_bytes
from ...traces.format import Trace
from ...traces.kinds import kind_name
from ..conclusion import conclude, fits_words
from ..conclusion.speed import estimated
from ..findings.base import Finding
from ..records.cure import Cure
from ..records.files import CURES
from ..records.result import Figures
from ..run import FINISHED, Purpose, Run
from ..stages.context import Context, Steps
from .allocators import try_allocators
from .causes import causes_in
from .levers import RunTrial, try_levers


def find_cures(context: Context, measured: Run, uncapped: Run, run_trial: RunTrial) -> Steps[Run]:
    """The run's figures are `remedy`, which is one sentence and under it the lines to paste, and `cures`."""
    found = yield from try_allocators(context, measured, uncapped)
    if isinstance(found, Finding):
        return Run(FINISHED, {}, (found,), purpose=Purpose.CURE)
    if isinstance(found, str):
        figures = Figures(remedy=found)
    elif found <= (others_bytes := measured.figures.get("other_contexts_bytes", 0)):
        held = f"{format_bytes(found)} is missing, and the other ranks hold {format_bytes(others_bytes)} of this card"
        figures = Figures(remedy=f"{held}. Keep each rank to its own card, from before its first call of CUDA")
    elif settings := (yield from _other_settings(context)):
        figures = Figures(remedy=f"no allocator finishes the job as it is set{_largest_kind(uncapped)}. {settings}")
    else:
        missing = f"no allocator finishes the job on this card: {format_bytes(found)} is missing"
        figures = Figures(remedy=missing + _largest_kind(uncapped))
        if context.spec.job:
            figures = yield from _with_levers(context, measured, uncapped, run_trial, figures["remedy"])
    context.log(figures["remedy"].partition("\n")[0])
    return Run(FINISHED, figures, purpose=Purpose.CURE)


def _largest_kind(uncapped: Run) -> str:
    if not (kinds := uncapped.figures.get("peak_by_kind")):
        return ""
    kind = max(kinds, key=kinds.__getitem__)
    return f". The largest kind of memory at its peak is {kind_name(kind)}, {format_bytes(kinds[kind])}"


def _other_settings(context: Context) -> Steps[str | None]:
    if not (leaner := context.spec.kind.leaner(context.spec)):
        return None
    run = yield from context.of(leaner.spec, context.folder / CURES / "settings").run(Purpose.SETTINGS)
    if not (conclusion := conclude(leaner.spec, [run])).fits:
        return None
    step_s, error = conclusion.figures.get("est_decode_s_per_token"), conclusion.figures.get("est_error")
    speed = f", and decode in {1000 * step_s:,.0f} ms a token, {estimated(error)}" if step_s else ""
    without = context.spec.without_its_options if leaner.spec.allocator != context.spec.allocator else ""
    return (
        f"These changes{without} cost no quality, and finished it on the virtual GPU. They keep "
        f"{format_bytes(leaner.host_bytes)} in host RAM{speed}:\n{' '.join(leaner.keys)}"
    )


def _with_levers(context: Context, measured: Run, uncapped: Run, run_trial: RunTrial, missing: str) -> Steps[Figures]:
    """A habit that holds the peak is named first. If dropping it is enough, no lever is tried."""
    assert uncapped.trace
    trace = Trace.load(uncapped.trace)
    causes = causes_in(trace, uncapped.figures.get("idle_checkpointing"))
    sentences = [missing, *(cause.words for cause in causes)]
    beyond_levers_bytes = sum(cause.bytes for cause in causes if not cause.yields_to_levers)
    if beyond_levers_bytes and trace.least_peak_bytes - beyond_levers_bytes <= measured.figures["cap_bytes"]:
        return Figures(remedy=". ".join(sentences))
    cures = yield from try_levers(context, measured, uncapped, beyond_levers_bytes, run_trial)
    if cures and cures[0]["fits"]:
        sentences.append(_in_a_sentence(cures[0]))
    return Figures(remedy=". ".join(sentences), cures=cures)


def _in_a_sentence(cure: Cure) -> str:
    allocator = f" and allocator={cure['allocator']}" if "allocator" in cure else ""
    fits = fits_words(cure.get("steps"), has_doubts="doubts" in cure)
    return f"With levers={cure['levers']}{allocator} it {fits}, at {format_bytes(cure['peak_live_bytes'])}"
