"""What both recorders keep: events, and the phases and labels that fall between them."""

from __future__ import annotations

from abc import ABC, abstractmethod

from ...traces.events import EventLog
from ..capture import Recording


class MarkedLog(ABC):
    def __init__(self) -> None:
        self._log = EventLog()
        self._phases: list[tuple[int, str]] = []
        self._labels: list[tuple[int, list[tuple[int, int]]]] = []

    @abstractmethod
    def _drain(self) -> None:
        """Moves the events so far into the log."""

    def mark(self, phase: str) -> None:
        self._drain()
        self._phases.append((len(self._log), phase))

    def rename(self, phase: str) -> None:
        """The one that is under way."""
        self._phases[-1] = self._phases[-1][0], phase

    def label(self, kinds: dict[int, int]) -> None:
        self._drain()
        self._labels.append((len(self._log), list(kinds.items())))

    def _recording(self) -> Recording:
        log = self._log
        return Recording(log.sites, self._phases, self._labels, log.gaps, list(log.start_blocks.items()), log.events)
