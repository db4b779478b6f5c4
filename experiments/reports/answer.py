"""What a trial's page and its run in MLflow say: first the answer, and then the rest of its summary."""

from __future__ import annotations

from ...devices.units import format_bytes
from ...traces.oom_record import OomRecord
from ...trials.conclusion import Conclusion
from ...trials.records.result import Result
from ..cures.rows import Rows, lever_rows
from .measures import is_lossy, source_of_times, times_of
from .terminal import asking_rows, device_of, doubt_rows, figure_rows, remark_rows, remedy_rows, tried_rows
from .terminal_oom import diagnosis_rows

TO_PASTE = ("", "command", "to use")  # the labels of rows that are code


def answer_rows(result: Result, command: str) -> Rows:
    """The outcome, the cause, the cure and the command."""
    conclusion, oom = Conclusion.of(result), result.get("oom")
    outcome = [conclusion.headline + (", lossy" if is_lossy(result) else "")]
    outcome += [device_of(result)] if "device" in result else []
    if conclusion.fits and "peak_live_bytes" in result:
        outcome.append(f"peak live {format_bytes(result['peak_live_bytes'])}")
    if times := times_of(result):
        outcome.append(f"{times} ({source_of_times(result)})")
    cause = _cause(oom) if oom else conclusion.reason
    return [
        ("outcome", "; ".join(outcome)),
        *([("cause", cause)] if cause else []),
        *remedy_rows(result.get("remedy")),
        ("command", command),
    ]


def _cause(oom: OomRecord) -> str:
    """The verdict is on one request. By itself it would blame the allocator for a job that none could finish."""
    rows = dict(diagnosis_rows(oom))
    if oom["verdict"] == "fragmentation" and oom.get("uncapped", {}).get("perfect_allocator_finishes") is False:
        return f"{rows['verdict']}. But without a cap, {rows['uncapped']}"
    return rows["verdict"]


def detail_rows(result: Result, *, with_lines: bool = True) -> Rows:
    """What bears on the answer comes first. A memory view lists the source lines itself."""
    diagnosis = diagnosis_rows(result["oom"])[1:] if "oom" in result else []
    said = ("device", "why") if with_lines else ("device", "why", "live", "lines")
    figures = [(label, text) for label, text in diagnosis + figure_rows(result) if label not in said]
    first = doubt_rows(result) + asking_rows(result) + tried_rows(result)
    return first + figures + lever_rows(result) + remark_rows(result)
