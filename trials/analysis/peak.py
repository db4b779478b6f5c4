"""What holds a trial's peak, by kind and by source line, and whether its memory grows from step to step."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from ...devices.units import KIB, format_bytes
from ...traces.diagnose import bytes_by_line, holders, line_of
from ...traces.format import Trace
from ...traces.kinds import bytes_by_kind, peak_event, step_ends
from ..records.result import Result, add_doubt

_LINES_KEPT, _STEPS_COMPARED = 8, 3
_LEAST_GROWTH_BYTES = KIB  # a step; a list of losses grows by less, and harms nobody
_LONG_RUN_STEPS = 100_000  # growth that fills the card sooner than this is a doubt


@dataclass(frozen=True)
class Growth:
    bytes_a_step: int
    line: str


def describe_peak(trace: Trace, result: Result, *, generates: bool) -> None:
    index = peak_event(trace)
    if not trace.peak_live_bytes:
        return
    kinds = bytes_by_kind(trace, index)
    kv_bytes = kinds.pop("kv")
    if generates:
        weights = kinds.pop("parameters")
        kinds = {"weights": weights, "kv": kv_bytes, "activations": sum(kinds.values()), "other": 0}
    else:
        kinds["activations"] += kv_bytes
    kinds["other"] += result["peak_live_bytes"] - trace.peak_live_bytes  # what the trace missed
    if kinds["other"] >= 0:
        result["peak_by_kind"] = kinds
    if "steps" in result and (phase := trace.phase_at(index - 1)):
        result["peak_phase"] = phase
    result["peak_holders"] = holders(trace, index, _LINES_KEPT)


def growth_of(trace: Trace, last_step: int | None = None, *, has_ranks: bool = False) -> Growth | None:
    """The least of the last few steps', so that what soon settles is none. It takes three steps to tell."""
    ends = step_ends(trace)[:last_step][-_STEPS_COMPARED - 1 :]
    held = [bytes_by_line(trace, end) for end in ends]
    if has_ranks:  # FSDP's buffers have no line. They wait for another stream, and a full allocator gets them back
        held = [{line: each[line] for line in each.keys() - {line_of(())}} for each in held]
    growths = [growth for before, after in itertools.pairwise(held) if (growth := _growth_between(before, after))]
    return min(growths, key=lambda each: each.bytes_a_step) if 1 < len(growths) == len(held) - 1 else None


def _growth_between(before: dict[str, tuple[int, int]], after: dict[str, tuple[int, int]]) -> Growth | None:
    # More tensors, not only larger ones: batches of varying length change the sizes.
    grown = {
        line: size - before.get(line, (0, 0))[0]
        for line, (size, count) in after.items()
        if count > before.get(line, (0, 0))[1]
    }
    total = sum(size for size, _ in after.values()) - sum(size for size, _ in before.values())
    bytes_a_step = min(total, sum(grown.values()))
    if bytes_a_step < _LEAST_GROWTH_BYTES:
        return None
    return Growth(bytes_a_step, max(grown, key=grown.__getitem__))


def report_growth(trace: Trace, result: Result, *, was_stopped: bool, shortened_at: int | None) -> None:
    """Shortened epochs free what a whole one would pile up, so only the steps before them count."""
    if not (growth := growth_of(trace, shortened_at, has_ranks=result.get("world_size", 1) > 1)):
        return
    text = f"memory grows by {format_bytes(growth.bytes_a_step)} a step, most of it from {growth.line}"
    if (was_stopped or shortened_at) and "cap_bytes" in result:
        steps_left = (result["cap_bytes"] - result["peak_live_bytes"]) // growth.bytes_a_step
        if steps_left < _LONG_RUN_STEPS:
            add_doubt(result, "growth", f"{text}, which leaves room for about {steps_left:,} more steps")
            return
    result["notes"].append(text)
