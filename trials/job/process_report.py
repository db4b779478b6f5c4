"""What one process of a user's job comes to, once its capture is read."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from ...probe.capture import PROCESSES, Capture, Failure, Recording
from ...traces.oom_record import OomRecord
from ..analysis.reading import Reading
from ..records.spec import TrialSpec
from ..run import FINISHED, Ending, Run, Suspect


@dataclass(frozen=True)
class ProcessReport:
    capture: Capture
    run: Run
    is_overlap: bool = False  # its error is the allocator's, and overturns whatever else happened
    last_oom: OomRecord | None = None  # if a request failed, and no later one succeeded

    @property
    def program(self) -> str:
        return f"python {self.capture.command}"

    @property
    def error(self) -> Ending | None:
        """One that it did not catch."""
        return None if self.run.ending == FINISHED else self.run.ending

    @property
    def peak_bytes(self) -> int:
        return self.run.figures.get("peak_live_bytes", 0)

    @property
    def used_the_gpu(self) -> bool:
        return bool(self.peak_bytes or self.last_oom)

    @property
    def was_killed_on_the_card(self) -> bool:
        return self.capture.cuda_started_s is not None and self.capture.ended_s is None


def report_of(capture: Capture, spec: TrialSpec, folder: Path) -> ProcessReport:
    """Also saves the process's trace."""
    if capture.ended_s is None:
        return ProcessReport(capture, Run(FINISHED, {}))
    recording = None
    if (path := capture.recording_path(folder)).exists():
        with path.open("rb") as file:
            recording = Recording.read(file)
    reading, trace = Reading(capture, recording, spec), folder / PROCESSES / f"{capture.pid}.zip"
    reading.save_trace(trace)
    run = reading.run(reading.ending_of(capture.failure) if capture.failure else FINISHED)
    failure = capture.failure or Failure("SystemExit", "")
    # A library reads many placeholders that decide nothing, so its read counts only if the job failed in that call.
    line = failure.line if failure.line and failure.line == capture.last_read_by_library else capture.last_guess
    run = replace(run, suspect=Suspect(line, failure.kind) if line else None, trace=trace if trace.exists() else None)
    return ProcessReport(capture, run, reading.overlap is not None, reading.final_oom())
