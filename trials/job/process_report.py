"""What one process of a user's job comes to, once its capture is read."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from ...probe.capture import PROCESSES, Capture, Failure, Recording
from ...traces.oom_record import OomRecord
from ..analysis.reading import Reading
from ..records.result import Result, Suspect
from ..records.spec import TrialSpec


@dataclass
class ProcessReport:
    pid: int
    command: str
    cuda_started_s: float | None = None
    ended_s: float | None = None
    card: str = ""
    result: Result = field(default_factory=Result)  # its figures, notes and doubts
    error: Result | None = None  # the status and reason of an error that it did not catch
    is_overlap: bool = False  # that error is the allocator's, and overturns whatever else happened
    ended_of_refusal: bool | None = None  # None for a library's own error, which may hide its cause
    was_terminated: bool = False
    suspect: Suspect | None = None
    last_oom: OomRecord | None = None  # if a request failed, and no later one succeeded

    @property
    def used_the_gpu(self) -> bool:
        return bool(self.result.get("peak_live_bytes") or self.last_oom)

    def trace_path(self, folder: Path) -> Path:
        return folder / PROCESSES / f"{self.pid}.zip"


def report_of(capture: Capture, spec: TrialSpec, folder: Path) -> ProcessReport:
    """Also saves the process's trace."""
    report = ProcessReport(capture.pid, capture.command, capture.cuda_started_s, capture.ended_s, capture.card)
    if capture.ended_s is None:
        return report
    recording = None
    if (path := capture.recording_path(folder)).exists():
        with path.open("rb") as file:
            recording = Recording.read(file)
    report.result["notes"], report.was_terminated = [], capture.was_terminated
    reading = Reading(capture, recording, spec, report.result)
    reading.save_trace(report.trace_path(folder))
    if capture.failure:
        report.error, report.ended_of_refusal = (
            reading.outcome_of(capture.failure),
            capture.failure.of_refused_connection,
        )
    failure = capture.failure or Failure("SystemExit", "")
    # A library reads many placeholders that decide nothing, so its read counts only if the job failed in that call.
    line = failure.line if failure.line and failure.line == capture.last_read_by_library else capture.last_guess
    if line:
        report.suspect = {"line": line, "error": failure.kind}
    if reading.overlap:
        report.error, report.is_overlap = reading.overlap, True
    if not (report.error and report.error["status"] == "oom"):
        reading.weigh_survived_ooms()
    report.last_oom = reading.final_oom()
    return report
