"""Lightning is shown the cards that it asks for, and starts only the chosen rank.

ranks/launchers.py lets its `ddp_spawn` start one worker.
"""

from __future__ import annotations

import functools
import os
import sys
from typing import Any, NoReturn

from ...devices.patching import Original, patch, wrap
from ...devices.virtual import VirtualGPU, visible_cards
from ..hooks import Hooks
from ..ranks.launchers import LOOPBACK, place_of_rank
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


def _show_cards_then_check(gpu: VirtualGPU, check_ids: Original, gpus: list[int], *args: Any, **kwargs: Any) -> Any:
    """The machine has as many cards as `Trainer(devices=...)` asks for."""
    count = max(gpus, default=0) + 1
    if not gpu.show_cards(count):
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
