"""What holds a trial's peak, by kind and by source line, and whether its memory grows from step to step."""

from __future__ import annotations

from dataclasses import dataclass

from ...devices.units import KIB, format_bytes
from ...traces.diagnose import bytes_by_line, holders
from ...traces.format import Trace
from ...traces.kinds import bytes_by_kind, peak_event, step_ends
from ..records.result import Result, add_doubt

_LINES_KEPT = 8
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
    result["peak_holders"] = holders(trace, index, _LINES_KEPT)


def growth_of(trace: Trace) -> Growth | None:
    """Between the ends of the last two steps. The first step is left out, since it makes the optimizer's state."""
    ends = step_ends(trace)[1:]
    if len(ends) < 2:
        return None
    before, after = bytes_by_line(trace, ends[-2]), bytes_by_line(trace, ends[-1])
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


def report_growth(trace: Trace, result: Result, *, was_stopped: bool) -> None:
    if not (growth := growth_of(trace)):
        return
    text = f"memory grows by {format_bytes(growth.bytes_a_step)} a step, most of it from {growth.line}"
    if was_stopped and "cap_bytes" in result:
        steps_left = (result["cap_bytes"] - result["peak_live_bytes"]) // growth.bytes_a_step
        if steps_left < _LONG_RUN_STEPS:
            add_doubt(result, "growth", f"{text}, which leaves room for about {steps_left:,} more steps")
            return
    result["notes"].append(text)
