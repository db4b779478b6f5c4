"""Notices when a job that has trained goes on to evaluate or to save, and marks that in the trace."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from ...devices.torch_names import current, patch
from ...traces.events import EVALUATION_PHASE
from ..hooks import Hooks
from ..torch_import import once_imported
from .steps import StepCounter

SAVING, TRAINING = "saving", "training"
_TRAIN = "torch.nn:Module.train"
_SAVES = ("torch:save", "torch.distributed.checkpoint:save")
_MOST_MARKS = 256  # each costs a little time


class Phases:
    def __init__(self, hooks: Hooks, counter: StepCounter) -> None:
        self._hooks, self._counter = hooks, counter
        self._marks = self.saves = 0
        self._evaluated_from: int | None = None  # the launches until an evaluation that is under way
        counter.before_each.append(lambda _: self._end_evaluation())
        hooks.at_end.append(self._end_evaluation)
        self._watch_modules()
        for name in _SAVES:
            once_imported(name.partition(":")[0], lambda name=name: patch(name, self._saving(current(name))))
        once_imported("safetensors.torch", self._watch_safetensors)

    def saw(self, code: str) -> None:
        if code not in self._hooks.figures.setdefault("seen", []):
            self._hooks.figures["seen"].append(code)

    def has_seen(self, code: str) -> bool:
        return code in self._hooks.figures.get("seen", ())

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

    def _watch_modules(self) -> None:
        train = current(_TRAIN)

        @functools.wraps(train)
        def note_then_train(module: torch.nn.Module, mode: bool = True) -> Any:
            learns = any(each is not None and each.requires_grad for each in module._parameters.values())
            if learns and module.training and not mode:
                self.begin_evaluation()
            elif learns and mode and not module.training and self._evaluated_from is not None:
                self._end_evaluation()
                self._mark(TRAINING)
            return train(module, mode)

        patch(_TRAIN, note_then_train)

    def _watch_safetensors(self) -> None:
        library: Any = sys.modules["safetensors.torch"]
        library.save_file = self._saving(library.save_file)

    def _saving(self, save: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(save)
        def note_then_save(*args: Any, **kwargs: Any) -> Any:
            only_pickles = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.")
            if only_pickles or not self._counter.done:
                return save(*args, **kwargs)
            self._mark(SAVING)
            value = save(*args, **kwargs)
            self.saves += 1
            self.saw("save")
            self._mark(TRAINING if self._evaluated_from is None else EVALUATION_PHASE)
            return value

        return note_then_save
