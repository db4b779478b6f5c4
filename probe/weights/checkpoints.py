"""What transformers' and diffusers' loaders have in common when a checkpoint is not on this machine."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from ...devices.patching import Arguments
from ..hooks import Hooks

ABSENT = "\0absent.safetensors"  # in place of a checkpoint's path; no file can have this name
OFFLINE = {"local_files_only": True, "force_download": False}
_LFS_POINTER = b"version https://git-lfs"


def are_here(files: Iterable[str | os.PathLike[str]]) -> bool:
    """Whether all exist, and none is the pointer that a clone without Git LFS has in its place."""
    for path in files:
        if not os.path.isfile(path):
            return False
        with open(path, "rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                return False
    return True


def shards_are_here(index: str | os.PathLike[str]) -> bool:
    """Whether the index of a sharded checkpoint is here, and every file that it names."""
    if not are_here([index]):
        return False
    shards = set(json.loads(Path(index).read_bytes())["weight_map"].values())
    return are_here(Path(index).parent / shard for shard in shards)


def outline_of(parameter: Any) -> torch.Tensor:
    """A meta tensor of its whole shape. Under DeepSpeed's ZeRO-3 a parameter is empty from the start."""
    return torch.empty(tuple(getattr(parameter, "ds_shape", parameter.shape)), dtype=parameter.dtype, device="meta")


def note_absence(hooks: Hooks, name: object) -> None:
    hooks.found("weights_absent", name=str(name))


def offload_to_host_only(hooks: Hooks, choose_devices: Callable[[], Any], arguments: Arguments) -> Any:
    """The device map. The card's memory is the same whether the rest of a model waits on a disk or in host RAM."""
    is_asked_for = "cpu" in (arguments["max_memory"] or ())
    device_map = choose_devices()
    if not isinstance(device_map, dict):
        return device_map
    off_the_card = [name for name, device in device_map.items() if str(device) in ("cpu", "disk")]
    if off_the_card and isinstance(arguments["device_map"], str):
        hooks.found(
            "offloaded_as_asked" if is_asked_for else "offloaded_model",
            device_map=arguments["device_map"],
            model=type(arguments["model"]).__name__,
            first=off_the_card[0] or "its first layer",
        )
    return {name: "cpu" if name in off_the_card else device for name, device in device_map.items()}
