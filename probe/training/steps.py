"""Counts optimizer steps, and ends the job after as many as were asked for."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..hooks import Hooks


class StepCounter:
    """A job may have several optimizers. A step is over when each that has ever stepped has stepped again."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks, self._limit = hooks, hooks.settings.steps
        self._counts: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._begun = self._done = 0
        self.before_each: list[Callable[[int], None]] = []  # called with the number of the step that begins
        self.after_each: list[Callable[[int], None]] = []  # called with the number of steps that are over
        register_optimizer_step_pre_hook(self._before)
        register_optimizer_step_post_hook(self._after)

    def _before(self, optimizer: Optimizer, *_: object) -> None:
        if (count := self._counts.setdefault(optimizer, 0)) > self._done:  # another one steps less often
            self._completed(count)
        if self._begun == self._done:
            self._begun += 1
            for call in self.before_each:
                call(self._begun)

    def _after(self, optimizer: Optimizer, *_: object) -> None:
        self._counts[optimizer] += 1
        if (count := min(self._counts.values())) > self._done:
            self._completed(count)

    def _completed(self, count: int) -> None:
        self._begun = self._done = self._hooks.figures["steps"] = count
        for call in self.after_each:
            call(count)
        if self._limit is None or count < self._limit:
            return
        self._hooks.found("stopped_early", steps=count)
        if count == 1:
            self._hooks.found("one_step")
        self._hooks.end_early()
