"""Asks transformers' Trainer and Lightning, as a callback would, for one evaluation, one save and one more step."""

from __future__ import annotations

import functools
import math
import sys
from typing import Any

from ..torch_import import once_imported
from .loaders import Loaders
from .work import Work

_TRANSFORMERS = "transformers.trainer_callback"
_LIGHTNING = ("lightning.pytorch.trainer.call", "pytorch_lightning.trainer.call")


class Trainers:
    def __init__(self, work: Work, loaders: Loaders) -> None:
        self._work, self._loaders = work, loaders
        self.are_in_charge = False
        once_imported(_TRANSFORMERS, self._adapt_transformers)
        for module in _LIGHTNING:
            once_imported(module, functools.partial(self._adapt_lightning, module))

    def _is_time_to_ask(self, steps_left: float) -> bool:
        self.are_in_charge = True
        if steps_left <= 2 or not self._work.has_no_room_for(steps_left):
            return False
        self._work.is_in_a_hurry = True  # so that its loader is read ahead
        if not self._loaders.have_given_the_largest():
            return False
        self._work.note_shortening()
        return True

    def _adapt_transformers(self) -> None:
        handler = sys.modules[_TRANSFORMERS].CallbackHandler
        call_event = handler.call_event

        @functools.wraps(call_event)
        def call_then_steer(callbacks: Any, event: str, args: Any, state: Any, *more: Any, **kwargs: Any) -> Any:
            control = call_event(callbacks, event, args, state, *more, **kwargs)
            if event == "on_train_begin":
                callbacks.alloclab_asked_at = math.inf
            elif event == "on_step_end" and callbacks.alloclab_asked_at == math.inf:
                if self._is_time_to_ask(state.max_steps - state.global_step):
                    callbacks.alloclab_asked_at = state.global_step
                    control.should_evaluate, control.should_save = (
                        args.eval_strategy != "no",
                        args.save_strategy != "no",
                    )
            elif event in ("on_step_end", "on_epoch_end") and state.global_step > callbacks.alloclab_asked_at:
                control.should_training_stop, control.should_evaluate, control.should_save = True, False, False
            return control

        handler.call_event = call_then_steer

    def _adapt_lightning(self, module: str) -> None:
        calls: Any = sys.modules[module]
        call_hooks = calls._call_callback_hooks

        @functools.wraps(call_hooks)
        def call_then_steer(trainer: Any, event: str, *args: Any, **kwargs: Any) -> None:
            call_hooks(trainer, event, *args, **kwargs)
            if event == "on_fit_start":
                trainer.alloclab_asked_at = math.inf
            elif event == "on_train_batch_end" and not trainer.fit_loop._should_accumulate():
                self._steer_lightning(trainer)

        calls._call_callback_hooks = call_then_steer

    def _steer_lightning(self, trainer: Any) -> None:
        """It validates and saves at the end of an epoch, so the epoch is ended."""
        loop = trainer.fit_loop
        if trainer.global_step > trainer.alloclab_asked_at:
            trainer.should_stop, loop.min_epochs, loop.epoch_loop.min_steps = True, 0, 0
        elif self._is_time_to_ask(_steps_left(trainer)):
            trainer.alloclab_asked_at = trainer.global_step
            trainer.val_check_batch = trainer.check_val_every_n_epoch = 1
            loop.epoch_loop.batch_progress.is_last_batch = True
            if 0 <= trainer.max_epochs <= trainer.current_epoch + 1:
                loop.max_epochs = trainer.current_epoch + 2


def _steps_left(trainer: Any) -> float:
    epochs = math.inf if trainer.max_epochs < 0 else trainer.max_epochs
    in_all = trainer.num_training_batches * epochs / trainer.accumulate_grad_batches
    return min(in_all, math.inf if trainer.max_steps < 0 else trainer.max_steps) - trainer.global_step
