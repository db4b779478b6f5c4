"""How much a job has done. Work is counted and not timed, so that every run of a job leaps alike."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ..measurement import Measurement
from ..values.host_values import host_values

AMOUNT = 30_000  # in launches of kernels: a job with less to do is run in full
_A_STEP, _A_BATCH, _A_SAVE = 100, 10, 5_000  # what these count for beside their launches
_ELEMENTS_A_LAUNCH = 10_000  # of a batch, which take the host as long to make
_LONGEST_S = 60  # for a job whose time goes to the host, where nothing is counted
_LEAST_STEPS = 3  # the optimizer's state appears in the first step, and meets activations in the second
_STEPS_TO_SHOW_GROWTH = 7


class Work:
    def __init__(self, measurement: Measurement) -> None:
        assert measurement.gpu
        self._measurement, self._counters, self._values = measurement, measurement.gpu.counters, host_values()
        self.account = measurement.account
        self._started_s: float | None = None
        self._count_at_start = 0
        self._live_bytes: list[int] = []  # at the end of each of the first steps
        self._is_long = False
        self.steps = self.saves = 0  # that ran
        self._loading = 0  # the work of making batches
        self.missing_bytes = self.most_missing_bytes = 0  # that the turns which were leapt over would have kept

    @property
    def leapt_steps(self) -> int:
        return self._measurement.leapt_steps

    def start(self) -> None:
        self._started_s, self._count_at_start = time.monotonic(), self.count()

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For our own use of the job's code, which is not followed."""
        tracer = sys.gettrace()
        sys.settrace(None)
        try:
            yield
        finally:
            sys.settrace(tracer)

    def launches(self) -> int:
        return self._counters.launches

    def elements(self) -> int:
        """That operators have made."""
        return self._values.elements_made if self._values else 0

    def has_read_placeholders(self) -> bool:
        return bool(self._values and self._values.read_backs)

    def count(self) -> int:
        return self._counters.launches + _A_STEP * self.steps + self._loading + _A_SAVE * self.saves

    def note_batch(self, elements: int) -> None:
        self._loading += _A_BATCH + elements // _ELEMENTS_A_LAUNCH

    def live_bytes(self) -> int:
        """On all cards."""
        return self._measurement.stats().live_bytes

    def spare_bytes(self) -> int:
        """On the card that has least."""
        return min((each.room.cap_bytes - each.stats().live_bytes for each in self._measurement.cards()), default=0)

    def step_is_over(self, steps: int) -> None:
        self.steps = steps
        if len(self._live_bytes) < _STEPS_TO_SHOW_GROWTH:
            self._live_bytes.append(self.live_bytes())

    def is_steady(self) -> bool:
        """Whether enough steps have run to know what a step holds, and whether that grows."""
        steps = len(self._live_bytes)
        return steps >= _STEPS_TO_SHOW_GROWTH or (
            steps >= _LEAST_STEPS and self._live_bytes[-1] <= self._live_bytes[-2]
        )

    def is_long(self, ahead: float = 0) -> bool:
        """`ahead` is work that is known to come. Once a job is long, it stays so."""
        is_slow = self._started_s is not None and time.monotonic() > self._started_s + _LONGEST_S
        self._is_long |= is_slow or self.count() - self._count_at_start + ahead > AMOUNT
        return self._is_long

    def note_leap(self, steps: int, kept_bytes: int, repeated_on_host: Iterable[tuple[Any, int]]) -> None:
        self._measurement.host_ram.count_unmade(repeated_on_host)
        if self._measurement.settings.whole_job:
            self._measurement.capture.figures.setdefault("shortened_at", self.steps)
        self._measurement.leap_over(steps)
        self.missing_bytes += kept_bytes
        self.most_missing_bytes = max(self.most_missing_bytes, self.missing_bytes)
