"""What holds a trial's peak, by kind and by source line, and whether its memory grows from step to step."""

from __future__ import annotations

import itertools
from dataclasses import replace

from ...devices.units import KIB
from ...traces.diagnose import bytes_by_line, holders, line_of
from ...traces.format import Trace
from ...traces.kinds import bytes_by_kind, peak_event, reported_kinds, step_ends
from ..findings.unseen import Growth
from ..records.result import Figures

_LINES_KEPT, _STEPS_COMPARED = 8, 3
_LONG_RUN_STEPS = 100_000
_LEAST_GROWTH_BYTES = KIB  # a step; a list of losses grows by less, and harms nobody


def describe_peak(trace: Trace, known: Figures, *, generates: bool) -> Figures:
    index, figures = peak_event(trace), Figures()
    if not trace.peak_live_bytes:
        return figures
    names = reported_kinds(trace, generates=generates)
    kinds = dict.fromkeys(["weights", "kv", "activations", "other"] if generates else names, 0)
    for name, size in zip(names, bytes_by_kind(trace, index).values(), strict=True):
        kinds[name] += size
    kinds["other"] += known["peak_live_bytes"] - trace.peak_live_bytes  # what the trace missed
    if kinds["other"] >= 0:
        figures["peak_by_kind"] = kinds
    if "steps" in known and (phase := trace.phase_at(index - 1)):
        figures["peak_phase"] = phase
    return figures | {"peak_holders": holders(trace, index, _LINES_KEPT)}


def growth_of(trace: Trace, last_step: int | None = None, *, has_ranks: bool = False) -> Growth | None:
    """The least of the last few steps', so that what soon settles is none. It takes three steps to tell."""
    ends = step_ends(trace)[:last_step][-_STEPS_COMPARED - 1 :]
    held = [bytes_by_line(trace, end) for end in ends]
    if has_ranks:  # FSDP's buffers have no line. They wait for another stream, and a full allocator gets them back
        held = [{line: each[line] for line in each.keys() - {line_of(())}} for each in held]
    growths = [growth for before, after in itertools.pairwise(held) if (growth := _growth_between(before, after))]
    return min(growths, key=lambda each: each.step_bytes) if 1 < len(growths) == len(held) - 1 else None


def _growth_between(before: dict[str, tuple[int, int]], after: dict[str, tuple[int, int]]) -> Growth | None:
    # More tensors, not only larger ones: batches of varying length change the sizes.
    grown = {
        line: size - before.get(line, (0, 0))[0]
        for line, (size, count) in after.items()
        if count > before.get(line, (0, 0))[1]
    }
    total = sum(size for size, _ in after.values()) - sum(size for size, _ in before.values())
    step_bytes = min(total, sum(grown.values()))
    if step_bytes < _LEAST_GROWTH_BYTES:
        return None
    return Growth(step_bytes, max(grown, key=grown.__getitem__))


def growth_in(trace: Trace, figures: Figures, *, was_stopped: bool, was_projected: bool) -> Growth | None:
    """Only the steps before the first leap count. `was_projected`: the leaps have counted what they left out."""
    growth = growth_of(trace, figures.get("shortened_at"), has_ranks=figures.get("world_size", 1) > 1)
    if not growth or "cap_bytes" not in figures:
        return growth
    leapt = 0 if was_projected else figures.get("reached_step", 0) - figures.get("steps", 0)
    steps_left = (figures["cap_bytes"] - figures["peak_live_bytes"]) // growth.step_bytes
    return (
        replace(growth, steps_left=steps_left) if steps_left < (_LONG_RUN_STEPS if was_stopped else leapt) else growth
    )
