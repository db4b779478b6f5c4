"""What both recorders keep: each card's events, and the phases and labels that fall between them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict

from ...traces.events import EventLog
from ..capture import Recording

Moment = dict[int, int]  # the number of events so far, by card


class MarkedLog(ABC):
    def __init__(self) -> None:
        self._log = EventLog()  # of card 0, or of the CPU
        self._logs = defaultdict(self._log.with_same_sites, {0: self._log})
        self._phases: list[tuple[Moment, str]] = []
        self._labels: list[tuple[Moment, list[tuple[int, int]]]] = []

    @abstractmethod
    def _drain(self) -> None:
        """Moves the events so far into the logs."""

    def _now(self) -> Moment:
        self._drain()
        return {card: len(log) for card, log in list(self._logs.items())}

    def mark(self, phase: str) -> None:
        self._phases.append((self._now(), phase))

    def rename(self, phase: str) -> None:
        """The one that is under way."""
        self._phases[-1] = self._phases[-1][0], phase

    def label(self, kinds: dict[int, int]) -> None:
        self._labels.append((self._now(), list(kinds.items())))

    def _recording(self, card: int = 0) -> Recording:
        log = self._logs[card]
        phases = [(moment.get(card, 0), phase) for moment, phase in self._phases]
        labels = [(moment.get(card, 0), kinds) for moment, kinds in self._labels]
        return Recording(log.sites, phases, labels, log.gaps, list(log.start_blocks.items()), log.events)
