"""Sets a replay beside its recording: how they differ, and whether that could change what fits."""

from __future__ import annotations

from dataclasses import dataclass

from ..findings.replayed import BesideRecording, ReplayDiffers


@dataclass(frozen=True)
class Course:
    """How a trace went, when it was recorded or in one replay."""

    fits: bool
    cap_bytes: int
    peak_reserved_bytes: int  # 0 for a recording that has no segments


@dataclass(frozen=True)
class Comparison:
    """Of a trial under the allocator that its input was recorded under."""

    recording: Course
    trial: Course
    control: Course | None  # a replay with the recording's budget and layout; None if the allocator's options differ
    min_budget_bytes: int | None

    def notes(self) -> list[BesideRecording]:
        if not (recorded_bytes := self.recording.peak_reserved_bytes):
            return []
        notes = []
        if self.trial.peak_reserved_bytes != recorded_bytes:
            settings = "" if self.trial == self.control else "this trial's"
            notes.append(BesideRecording(self.trial.peak_reserved_bytes, recorded_bytes, settings))
        if self.control and self.control != self.trial and self._error_bytes():
            notes.append(BesideRecording(self.control.peak_reserved_bytes, recorded_bytes, "the recording's"))
        return notes

    def difference_that_matters(self) -> ReplayDiffers | None:
        if self.control is None:
            return None
        recording, trial, error = self.recording, self.trial, self._error_bytes()
        if trial.fits and not recording.fits and trial.cap_bytes <= recording.cap_bytes:
            return ReplayDiffers("fits")
        recording_took_bytes = recording.peak_reserved_bytes or recording.cap_bytes
        if not trial.fits and recording.fits and trial.cap_bytes >= recording_took_bytes:
            return ReplayDiffers("oom")
        if self.min_budget_bytes is None:
            return None
        spare = trial.cap_bytes - self.min_budget_bytes
        if trial.fits and error < 0 and -error > spare:
            return ReplayDiffers("less", -error)
        if not trial.fits and error > 0 and error >= -spare:
            return ReplayDiffers("more", error)
        return None

    def _error_bytes(self) -> int:
        """How much more the replay reserves than the recording did, under the same settings."""
        if self.control is None or not self.recording.peak_reserved_bytes:
            return 0
        return self.control.peak_reserved_bytes - self.recording.peak_reserved_bytes
