"""How much of a rehearsal's fixed amount of work a job has done. It is counted, so that every run ends alike."""

from __future__ import annotations

import time

from ..hooks import Hooks
from ..training.phases import Phases
from ..training.steps import StepCounter

AMOUNT = 30_000  # in launches of kernels, after the first step
_A_STEP, _A_BATCH, _A_SAVE = 100, 10, 5_000  # what these count for beside their launches
_LONGEST_S = 60  # for a job whose time goes to the host, where nothing is counted
_LEAST_STEPS = 3  # the optimizer's state appears in the first step, and meets activations in the second
_STEPS_TO_SHOW_GROWTH = 7


class Work:
    def __init__(self, hooks: Hooks, counter: StepCounter, phases: Phases) -> None:
        self._hooks, self._counter, self._phases = hooks, counter, phases
        self._started_s = 0.0
        self.batches = 0  # that loaders have given
        self.is_in_a_hurry = False  # the job is known to be far longer than the work allows
        self._counts: list[int] = []  # at the end of each step
        self._live_bytes: list[int] = []
        counter.after_each.append(self._step_is_over)

    def count(self) -> int:
        gpu = self._hooks.measurement.gpu
        assert gpu
        on_the_host = _A_STEP * self._counter.done + _A_BATCH * self.batches + _A_SAVE * self._phases.saves
        return gpu.counters.launches + on_the_host

    def live_bytes(self) -> int:
        allocator = self._hooks.measurement.allocator
        return allocator.stats().live_bytes if allocator else 0

    def _step_is_over(self, _step: int) -> None:
        self._started_s = self._started_s or time.monotonic()
        self._counts.append(self.count())
        self._live_bytes.append(self.live_bytes())

    def is_steady(self) -> bool:
        """Whether enough steps have run to know what a step holds, and whether that grows."""
        steps = len(self._live_bytes)
        return steps >= _STEPS_TO_SHOW_GROWTH or (
            steps >= _LEAST_STEPS and self._live_bytes[-1] <= self._live_bytes[-2]
        )

    def _left(self) -> int:
        if self.is_in_a_hurry or time.monotonic() > self._started_s + _LONGEST_S:
            return 0
        return AMOUNT - (self.count() - self._counts[0])

    def is_done(self) -> bool:
        return self.is_steady() and self._left() <= 0

    def has_no_room_for(self, steps: float) -> bool:
        """Half of what is left is kept for what follows them."""
        return self.is_steady() and steps * (self._counts[-1] - self._counts[-2]) > self._left() / 2

    def note_shortening(self) -> None:
        self._hooks.found("shortened", step=self._hooks.figures.setdefault("shortened_at", self._counter.done))
