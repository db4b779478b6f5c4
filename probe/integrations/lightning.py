"""Lightning is shown the cards that it asks for, starts only the chosen rank, and ends a long job early.

It is asked, as a callback would ask, for one validation, one save and one more step. ranks/launchers.py lets its
`ddp_spawn` start one worker, and whole_job/loaders.py knows that it reads a loader with `next`.
"""

from __future__ import annotations

import functools
import math
import os
import sys
from typing import Any, NoReturn

from ...devices.patching import Original, patch, wrap
from ...devices.virtual import VirtualGPU, visible_cards
from ..hooks import Hooks
from ..ranks.launchers import LOOPBACK, place_of_rank
from ..whole_job.trainers import Trainers
from .parts import Parts

RELEASES = ("lightning 2.6.6", "pytorch-lightning 2.6.6")

_FABRICS = ("lightning.fabric", "lightning_fabric")
_TRAINERS = ("lightning.pytorch", "pytorch_lightning")
_LAUNCH = "strategies.launchers.subprocess_script:_SubprocessScriptLauncher._call_children_scripts"
_FIRST_FOLDER = os.getcwd()  # Hydra may leave it later


def install(parts: Parts) -> None:
    if gpu := parts.hooks.measurement.gpu:
        checks = (f"{package}.utilities.device_parser:_sanitize_gpu_ids" for package in _FABRICS)
        wrap(*checks, lazily=True)(functools.partial(_show_cards_then_check, gpu))
        for package in (*_FABRICS, *_TRAINERS):
            patch(f"{package}.{_LAUNCH}", lambda launcher: _become_the_rank(parts.hooks, launcher), lazily=True)
    if parts.trainers:
        calls = (f"{package}.trainer.call:_call_callback_hooks" for package in _TRAINERS)
        wrap(*calls, lazily=True)(functools.partial(_call_then_steer, parts.trainers))


def _show_cards_then_check(gpu: VirtualGPU, check_ids: Original, gpus: list[int], *args: Any, **kwargs: Any) -> Any:
    """The machine has as many cards as `Trainer(devices=...)` asks for."""
    count = max(gpus, default=0) + 1
    if len(visible_cards(count).split(",")) > gpu.cards and not gpu.show_cards(count):
        _start_again({"CUDA_VISIBLE_DEVICES": visible_cards(count)})
    return check_ids(gpus, *args, **kwargs)


def _become_the_rank(hooks: Hooks, launcher: Any) -> None:
    """Lightning's first process is a rank itself, and starts the script again for each other one."""
    machine, local_rank = place_of_rank(hooks, launcher.num_nodes, launcher.num_processes)
    world_size = launcher.num_nodes * launcher.num_processes
    os.environ.update(LOOPBACK, NODE_RANK=str(machine), LOCAL_RANK=str(local_rank), WORLD_SIZE=str(world_size))
    if hooks.settings.rank:
        _start_again({})


def _start_again(variables: dict[str, str]) -> NoReturn:
    os.chdir(_FIRST_FOLDER)
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | variables)


def _call_then_steer(trainers: Trainers, call: Original, trainer: Any, event: str, *args: Any, **kwargs: Any) -> None:
    """It validates and saves at the end of an epoch, so the epoch is ended."""
    call(trainer, event, *args, **kwargs)
    if event == "on_fit_start":
        trainer.alloclab_asked_at = math.inf
    if event != "on_train_batch_end" or (loop := trainer.fit_loop)._should_accumulate():
        return
    if trainer.global_step > trainer.alloclab_asked_at:
        trainer.should_stop, loop.min_epochs, loop.epoch_loop.min_steps = True, 0, 0
    elif trainers.is_time_to_ask(_steps_left(trainer)):
        trainer.alloclab_asked_at = trainer.global_step
        trainer.val_check_batch = trainer.check_val_every_n_epoch = 1
        loop.epoch_loop.batch_progress.is_last_batch = True
        if 0 <= trainer.max_epochs <= trainer.current_epoch + 1:
            loop.max_epochs = trainer.current_epoch + 2


def _steps_left(trainer: Any) -> float:
    epochs = math.inf if trainer.max_epochs < 0 else trainer.max_epochs
    in_all = trainer.num_training_batches * epochs / trainer.accumulate_grad_batches
    return min(in_all, math.inf if trainer.max_steps < 0 else trainer.max_steps) - trainer.global_step
