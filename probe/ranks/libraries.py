"""The launchers of Accelerate and Lightning."""

from __future__ import annotations

import argparse
import functools
import os
import sys
from typing import Any, NoReturn

from ...devices.virtual import VirtualGPU, visible_cards
from ..hooks import Hooks
from ..torch_import import on_import
from .launchers import LOOPBACK, place_of_rank

_LIGHTNING_FABRICS = ("lightning.fabric", "lightning_fabric")
_LIGHTNING_TRAINERS = ("lightning.pytorch", "pytorch_lightning")
_FIRST_FOLDER = os.getcwd()  # Hydra may leave it later


def adapt_libraries(hooks: Hooks, gpu: VirtualGPU) -> None:
    def replace(module: str, path: str, wrap: Any) -> None:
        on_import(module, functools.partial(_replace, hooks, module, path, wrap))

    _show_accelerate_its_cards(gpu)
    replace("accelerate.utils.launch", "is_port_in_use", lambda _: lambda *_: False)  # it would connect to the port
    for package in _LIGHTNING_FABRICS:
        replace(f"{package}.utilities.device_parser", "_sanitize_gpu_ids", functools.partial(_with_enough_cards, gpu))
    for package in (*_LIGHTNING_FABRICS, *_LIGHTNING_TRAINERS):
        replace(
            f"{package}.strategies.launchers.subprocess_script",
            "_SubprocessScriptLauncher._call_children_scripts",
            lambda _: lambda launcher: _become_lightnings_rank(hooks, launcher),
        )


def _replace(hooks: Hooks, module: str, path: str, wrap: Any) -> None:
    *owners, name = path.split(".")
    try:
        owner = functools.reduce(getattr, owners, sys.modules[module])
        setattr(owner, name, wrap(getattr(owner, name)))
    except AttributeError:
        hooks.refuse("library_lacks", library=module.partition(".")[0], name=f"{module}.{path}")


def _show_accelerate_its_cards(gpu: VirtualGPU) -> None:
    """`accelerate launch --num_processes=N` starts one process unless it finds several cards."""
    if any("accelerate" in word for word in sys.orig_argv[1:3]):
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--num_processes", "--num-processes", nargs="?")
        count = parser.parse_known_args(sys.orig_argv)[0].num_processes or ""
        if count.isdigit():
            gpu.show_cards(max(int(count), gpu.cards))


def _with_enough_cards(gpu: VirtualGPU, check_ids: Any) -> Any:
    """The machine has as many cards as `Trainer(devices=...)` asks for."""

    def show_then_check(gpus: list[int], *args: Any, **kwargs: Any) -> Any:
        count = max(gpus, default=0) + 1
        if len(visible_cards(count).split(",")) > gpu.cards and not gpu.show_cards(count):
            _start_again({"CUDA_VISIBLE_DEVICES": visible_cards(count)})
        return check_ids(gpus, *args, **kwargs)

    return show_then_check


def _become_lightnings_rank(hooks: Hooks, launcher: Any) -> None:
    """Lightning's first process is a rank itself, and starts the script again for each other one."""
    machine, local_rank = place_of_rank(hooks, launcher.num_nodes, launcher.num_processes)
    world_size = launcher.num_nodes * launcher.num_processes
    os.environ.update(LOOPBACK, NODE_RANK=str(machine), LOCAL_RANK=str(local_rank), WORLD_SIZE=str(world_size))
    if hooks.settings.rank:
        _start_again({})


def _start_again(variables: dict[str, str]) -> NoReturn:
    os.chdir(_FIRST_FOLDER)
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | variables)
