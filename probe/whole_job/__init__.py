"""Where a job is stopped. Under `steps=auto` it first meets its largest batch, an evaluation and a save."""

from __future__ import annotations

import functools

from ..hooks import Hooks
from ..training.phases import Phases
from ..training.steps import StepCounter
from .loaders import Loaders
from .trainers import Trainers
from .work import Work

_MOST_EXTRA_STEPS = 16  # once the work is done, to reach the largest batch and the second epoch


def install(hooks: Hooks, counter: StepCounter, phases: Phases) -> Trainers | None:
    """Returns what a library's trainer is to ask, if the job is shortened."""
    if hooks.settings.whole_job:
        return _WholeJob(hooks, counter, phases).trainers
    if hooks.settings.steps:
        counter.after_each.append(functools.partial(_stop_after_steps, hooks))
    return None


def _stop_after_steps(hooks: Hooks, step: int) -> None:
    if step >= (hooks.settings.steps or 0):
        if step == 1:
            hooks.found("one_step")
        hooks.end_early("stopped_early", steps=step)


class _WholeJob:
    def __init__(self, hooks: Hooks, counter: StepCounter, phases: Phases) -> None:
        self._hooks, self._counter = hooks, counter
        self._work = Work(hooks, counter, phases)
        self._loaders = Loaders(hooks, counter, phases, self._work)
        self.trainers = Trainers(self._work, self._loaders)
        self._extra_steps = 0
        counter.after_each.append(self._step_is_over)
        hooks.at_end.append(self._name_what_was_not_seen)

    def _step_is_over(self, step: int) -> None:
        if not self._work.is_done():
            return
        self._extra_steps += 1
        if self._extra_steps <= _MOST_EXTRA_STEPS and (
            self.trainers.are_in_charge or self._loaders.have_more_to_show()
        ):
            return
        if (shortened_at := self._hooks.figures.get("shortened_at")) is not None:
            self._hooks.end_early("shortened", step=shortened_at)
        self._hooks.end_early("stopped_early", steps=step)

    def _name_what_was_not_seen(self) -> None:
        capture = self._hooks.measurement.capture
        if not capture.failure:
            self._loaders.name_what_was_not_read()
            if capture.was_stopped or "shortened_at" in capture.figures:
                self._loaders.name_what_was_not_seen(trainer_was_asked=self.trainers.are_in_charge)
