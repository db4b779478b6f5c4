"""Runs a job that used placeholders again with other answers, to see whether they made a difference."""

from __future__ import annotations

import time
from dataclasses import replace
from pathlib import Path

from ...probe.values.source_lines import shortened
from ..conclusion import is_decided, status_of
from ..findings.guessed import OtherAnswer
from ..records.files import LOG, OTHER_SIDE, SPEC, write_json
from ..records.spec import AllocatorSpec, TrialSpec
from ..run import Purpose, Run
from .context import Context, Steps
from .measure import measure
from .uncapped import run_shared

_MOST_OTHER_ANSWERS, _MOST_OTHER_SIDES = 3, 4
_SLOWER, _SPARE_S = 3, 30  # than the first run; a loop that a placeholder counts may be much longer


def try_other_answer(context: Context, first: Run) -> Steps[tuple[TrialSpec, Run] | None]:
    """For a job that failed after it read a placeholder. Returns the last try, and the spec that it had."""
    if status_of(first) != "failed" or not first.suspect:
        return None
    spec, log, lines, latest = context.spec, (context.folder / LOG).read_bytes(), [], first
    for _ in range(_MOST_OTHER_ANSWERS):
        if not (more := _next_lines(latest, lines)):
            break
        lines = [*lines, *more]
        context.log(f"the job failed on a placeholder, and gets the other answer at {', '.join(more)}")
        # A job that writes its files directly has done so once already.
        spec = replace(spec.with_job(answered_otherwise=lines), measured=spec.measured and spec.guards_files)
        latest = yield from measure(context.of(spec), Purpose.OTHER_ANSWER)
        write_json(context.folder / SPEC, context.spec.to_json())
        if context.interrupted or is_decided(latest):
            return spec, latest.with_findings(OtherAnswer(", ".join(map(shortened, lines)), first.ending.reason))
    (context.folder / LOG).write_bytes(log)
    return spec, latest


def _next_lines(failed: Run, tried: list[str]) -> list[str]:
    """The last line that read one. Once that has been tried, all the others."""
    if not failed.suspect:
        return []
    if failed.suspect.line not in tried:
        return [failed.suspect.line]
    return [line for line in dict.fromkeys(guess.line for guess in failed.guesses_of_values) if line not in tried]


def try_other_side(context: Context, first: Run) -> Steps[Run | None]:
    """If another answer trips an assertion, a real run would not give it, so that line then keeps its placeholder."""
    if not (first.guesses_of_values and context.spec.job):
        return None
    left_alone, other = [], None
    for _ in range(_MOST_OTHER_SIDES):
        spec = context.spec.with_job(other_side_but=left_alone)
        other = yield from _run(context, spec, context.folder / OTHER_SIDE, Purpose.OTHER_SIDE, first)
        if is_decided(other) or context.interrupted or not other.guesses_of_values:
            break
        left_alone = [*left_alone, other.guesses_of_values[-1].line]
        context.log(f"the other answer at {left_alone[-1]} ended the job, so that line keeps its placeholder")
    return other


def try_worst_routing(context: Context, first: Run) -> Steps[Run | None]:
    if not first.guesses_of_routing or status_of(first) != "ok":
        return None
    spec, folder = replace(context.spec, uneven_routing=True), context.folder / OTHER_SIDE / "routing"
    return (yield from _run(context, spec, folder, Purpose.WORST_ROUTING, first))


def _run(context: Context, spec: TrialSpec, folder: Path, purpose: Purpose, first: Run) -> Steps[Run]:
    allocator = AllocatorSpec.named("remap") if spec.allocator.name == "planned" else spec.allocator
    deadline = min(context.progress.deadline, time.monotonic() + _SLOWER * first.figures["wall_s"] + _SPARE_S)
    return (yield from run_shared(context.of(replace(spec.aside(), allocator=allocator), folder), purpose, deadline))
