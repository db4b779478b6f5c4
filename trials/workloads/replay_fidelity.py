"""Sets a replay beside its recording: a note where they differ, and a doubt where that could overturn the verdict."""

from __future__ import annotations

from dataclasses import dataclass

from ...devices.units import format_bytes


@dataclass(frozen=True)
class Run:
    """How a trace went, when it was recorded or in one replay."""

    fits: bool
    cap_bytes: int
    peak_reserved_bytes: int  # 0 for a recording that has no segments


@dataclass(frozen=True)
class Comparison:
    """Of a trial under the allocator that its input was recorded under."""

    recording: Run
    trial: Run
    control: Run | None  # a replay with the recording's budget and layout; None if the allocator's options differ
    min_budget_bytes: int | None

    def notes(self) -> list[str]:
        if not self.recording.peak_reserved_bytes:
            return []
        notes = []
        if self.trial.peak_reserved_bytes != self.recording.peak_reserved_bytes:
            settings = "" if self.trial == self.control else "with this trial's settings, "
            notes.append(f"{settings}the replay's {self._beside_recording(self.trial)}")
        if self.control and self.control != self.trial and self._error_bytes():
            notes.append(f"with the recording's settings, the replay's {self._beside_recording(self.control)}")
        return notes

    def doubt(self) -> str | None:
        if self.control is None:
            return None
        recording, trial, error = self.recording, self.trial, self._error_bytes()
        if trial.fits and not recording.fits and trial.cap_bytes <= recording.cap_bytes:
            return (
                "the replay fits, but the recorded job ran out of memory with this allocator and at least this budget"
            )
        if (
            not trial.fits
            and recording.fits
            and trial.cap_bytes >= (recording.peak_reserved_bytes or recording.cap_bytes)
        ):
            return "the replay runs out of memory, but the recorded job finished with this allocator within this budget"
        if self.min_budget_bytes is None:
            return None
        spare = trial.cap_bytes - self.min_budget_bytes
        difference = format_bytes(abs(error))
        if trial.fits and error < 0 and -error > spare:
            return (
                f"the replay reserves {difference} less than the recorded job did, which is more than it has to spare"
            )
        if not trial.fits and error > 0 and error >= -spare:
            return f"the replay reserves {difference} more than the recorded job did, and lacks no more than that"
        return None

    def _error_bytes(self) -> int:
        """How much more the replay reserves than the recording did, under the same settings."""
        if self.control is None or not self.recording.peak_reserved_bytes:
            return 0
        return self.control.peak_reserved_bytes - self.recording.peak_reserved_bytes

    def _beside_recording(self, replay: Run) -> str:
        replayed, recorded = replay.peak_reserved_bytes, self.recording.peak_reserved_bytes
        percent = 100 * abs(replayed - recorded) / recorded
        share = f"{percent:.1f}%" if percent >= 0.1 else "under 0.1%"
        return (
            f"peak reserved is {format_bytes(replayed)} and the recording's is {format_bytes(recorded)}: "
            f"{share} {'more' if replayed > recorded else 'less'}"
        )
