"""Notices when a job that has trained goes on to evaluate or to save, and marks that in the trace."""

from __future__ import annotations

from typing import Any

import torch

from ...devices.patching import Original, callers_frame, wrap
from ...traces.events import EVALUATION_PHASE
from ..hooks import Hooks
from .steps import StepCounter

SAVING, TRAINING = "saving", "training"
_MOST_MARKS = 256  # each costs a little time


class Phases:
    def __init__(self, hooks: Hooks, counter: StepCounter) -> None:
        self._hooks, self._counter = hooks, counter
        self._marks = self.saves = 0
        self._evaluated_from: int | None = None  # the launches until an evaluation that is under way
        counter.before_each.append(lambda _: self._end_evaluation())
        hooks.at_end.append(self._end_evaluation)
        wrap("torch.nn:Module.train")(self._note_then_train)
        wrap("torch:save")(self.note_then_save)
        wrap("torch.distributed.checkpoint:save", lazily=True)(self.note_then_save)

    def saw(self, code: str) -> None:
        if code not in self._hooks.figures.setdefault("seen", []):
            self._hooks.figures["seen"].append(code)

    def begin_evaluation(self) -> None:
        if self._counter.done and self._evaluated_from is None:
            self._evaluated_from = self._launches()
            self._mark(EVALUATION_PHASE)

    def _end_evaluation(self) -> None:
        if self._evaluated_from is not None and self._launches() != self._evaluated_from:
            self.saw("evaluation")
        self._evaluated_from = None

    def _launches(self) -> int:
        """Only the virtual GPU counts them."""
        measurement = self._hooks.measurement
        return measurement.gpu.counters.launches if measurement.gpu else self._marks

    def _mark(self, phase: str) -> None:
        self._marks += 1
        if self._marks <= _MOST_MARKS and self._hooks.measurement.recorder:
            self._hooks.measurement.report(phase)

    def _note_then_train(self, train: Original, module: torch.nn.Module, mode: bool = True) -> Any:
        learns = any(each is not None and each.requires_grad for each in module._parameters.values())
        if learns and module.training and not mode:
            self.begin_evaluation()
        elif learns and mode and not module.training and self._evaluated_from is not None:
            self._end_evaluation()
            self._mark(TRAINING)
        return train(module, mode)

    def note_then_save(self, save: Original, *args: Any, **kwargs: Any) -> Any:
        """The wrapper for a function that writes a checkpoint."""
        only_pickles = callers_frame().f_globals.get("__name__", "").startswith("torch.")
        if only_pickles or not self._counter.done:
            return save(*args, **kwargs)
        self._mark(SAVING)
        value = save(*args, **kwargs)
        self.saves += 1
        self.saw("save")
        self._mark(TRAINING if self._evaluated_from is None else EVALUATION_PHASE)
        return value
