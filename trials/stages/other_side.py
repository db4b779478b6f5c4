"""Runs a job that used placeholders once more, with answers from the other side, to see whether its peak moves."""

from __future__ import annotations

import time
from dataclasses import replace
from pathlib import Path

from ...devices.units import MIB, format_bytes
from ...probe.values.source_lines import shortened
from ..records.files import OTHER_SIDE
from ..records.options import ScriptOptions
from ..records.result import Guess, Result, add_doubt, guesses_of_values
from ..records.spec import AllocatorSpec, TrialSpec
from .context import Context, Steps
from .uncapped import run_shared

_MOST_RUNS = 4
_SHARE_THAT_MATTERS = 0.02  # of the peak
_SLOWER, _SPARE_S = 3, 30  # than the first run; a loop that a placeholder counts may be much longer
_DECIDED = {"branch": "a branch", "size": "a size or a loop count", "value": "what followed"}


def try_other_side(context: Context, result: Result) -> Steps[None]:
    """An answer that ends the job, as in an assertion, is no healthy run's. That line then keeps its placeholder."""
    if not (guesses := guesses_of_values(result)) or result["status"] not in ("ok", "oom"):
        return
    spec, left_alone = context.spec, []
    for _ in range(_MOST_RUNS):
        options = replace(spec.options_as(ScriptOptions), other_side_but=left_alone)
        other = yield from _run(context, replace(spec, options=options), context.folder / OTHER_SIDE, result)
        if other["status"] in ("ok", "oom"):
            return _compare(result, other)
        if context.interrupted or not guesses_of_values(other):
            break
        left_alone = [*left_alone, guesses_of_values(other)[-1]["line"]]
    _doubt(result, guesses[0], "The job did not finish with other answers, so their effect is not known")


def try_uneven_routing(context: Context, result: Result) -> Steps[None]:
    """Real routing lies between even and worst, so a job that fits under both has no doubt."""
    routed = [guess for guess in result.get("guesses", ()) if guess["kind"] == "routing"]
    if not routed or result["status"] != "ok":
        return
    folder = context.folder / OTHER_SIDE / "routing"
    other = yield from _run(context, replace(context.spec, uneven_routing=True), folder, result)
    text = f"evenly spread routing decided a size or a value at {shortened(routed[0]['line'])}. If nearly all rows pick"
    size = format_bytes(_demand_bytes(other))
    if other["status"] == "ok":
        result.setdefault("inexact", []).append(f"{text} alike, the job still fits, and peaks at {size}")
    elif other["status"] == "oom":
        add_doubt(result, "even_routing", f"{text} alike, the job runs out of memory, and needs at least {size}")
    else:
        add_doubt(result, "even_routing", f"{text} alike, the job does not finish, so its need is not known")


def _run(context: Context, spec: TrialSpec, folder: Path, first: Result) -> Steps[Result]:
    allocator = AllocatorSpec.named("remap") if spec.allocator.name == "planned" else spec.allocator
    second = replace(spec, allocator=allocator, trace=False, notes=[], measured=False)
    deadline = min(context.deadline, time.monotonic() + _SLOWER * first["wall_s"] + _SPARE_S)
    return (yield from run_shared(context, second, folder, "second run", deadline))


def _demand_bytes(result: Result) -> int:
    oom = result.get("oom", {})
    return max(result.get("peak_live_bytes", 0), oom.get("live_bytes", 0) + oom.get("requested_bytes", 0))


def _compare(first: Result, other: Result) -> None:
    before, after = _demand_bytes(first), _demand_bytes(other)
    margin = max(_SHARE_THAT_MATTERS * before, MIB)
    if not (earlier := [each for each in guesses_of_values(other) if each["peak_live_bytes"] <= before + margin]):
        return
    ends_sooner = "steps" in first and other.get("steps", 0) <= first["steps"]
    if first["status"] == "ok" and after > before + margin:
        outcome = "runs out of memory, and needs at least" if other["status"] == "oom" else "still fits, and peaks at"
        _doubt(first, earlier[-1], f"With another answer the job {outcome} {format_bytes(after)}")
    elif first["status"] == "oom" and other["status"] == "ok" and after < before - margin and not ends_sooner:
        _doubt(first, earlier[-1], f"With another answer the job fits, and peaks at {format_bytes(after)}")


def _doubt(result: Result, guess: Guess, effect: str) -> None:
    code = "guessed_size" if guess["kind"] == "size" else "guessed_branch"
    decided = f"{_DECIDED[guess['kind']]} at {shortened(guess['line'])}"
    add_doubt(result, code, f"a value that nobody computed decided {decided}. {effect}")
