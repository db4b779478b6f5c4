"""diffusers' `from_pretrained` for one model, with no download of weights."""

from __future__ import annotations

import functools
import json
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..hooks import Hooks
from .checkpoints import ABSENT, are_here, note_absence, offload_to_host_only, quantize_while_loading
from .weight_recipes import invented_weight, saved_weight
from .wrapping import Arguments, wrap

_MODULE = "diffusers.models.modeling_utils"
_OFFLINE = {"local_files_only": True, "force_download": False}


class _AbsentCheckpoint(dict[str, Any]):
    """A state dict that is filled once its model is known."""


def install(hooks: Hooks) -> None:
    loader = _Loader(hooks)
    for name in ("_fetch_index_file", "_fetch_index_file_legacy"):
        wrap(hooks, _MODULE, name, tuple(_OFFLINE), _find_index)
    wrap(hooks, _MODULE, "_get_model_file", ("pretrained_model_name_or_path", *_OFFLINE), loader.find_file)
    for module in (_MODULE, "diffusers.models.model_loading_utils"):  # for one file, and for shards
        wrap(hooks, module, "load_state_dict", ("checkpoint_file",), _read)
    wrap(hooks, _MODULE, "ModelMixin._fix_state_dict_keys_on_load", ("self", "state_dict"), loader.fill)
    offload = functools.partial(offload_to_host_only, hooks)
    wrap(hooks, _MODULE, "_determine_device_map", ("model", "device_map"), offload)
    wrap(hooks, "diffusers.quantizers.base", "DiffusersQuantizer.preprocess_model", ("self", "model"), loader.quantize)


def _find_index(find: Callable[[], Path | None], arguments: Arguments) -> Path | None:
    """The index of a sharded checkpoint, if all of its shards are here."""
    arguments.update(_OFFLINE)
    if (index := find()) is None or not are_here([index]):
        return None
    shards = set(json.loads(index.read_bytes())["weight_map"].values())
    return index if are_here(index.parent / shard for shard in shards) else None


def _read(read: Callable[[], dict[str, Any]], arguments: Arguments) -> dict[str, Any]:
    file = arguments["checkpoint_file"]
    if isinstance(file, dict):
        return file
    if file == ABSENT:
        return _AbsentCheckpoint()
    return {name: saved_weight(tensor) for name, tensor in read().items()}


class _Loader:
    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self._without_weights: weakref.WeakSet[Any] = weakref.WeakSet()

    def find_file(self, find: Callable[[], str], arguments: Arguments) -> str:
        arguments.update(_OFFLINE)
        try:
            if are_here([file := find()]):
                return file
        except OSError:
            pass  # the config has been read, so the name is right
        note_absence(self._hooks, Path(arguments["pretrained_model_name_or_path"], arguments["subfolder"] or ""))
        return ABSENT

    def fill(self, rename_old_keys: Callable[[], Any], arguments: Arguments) -> Any:
        model, state_dict = arguments["self"], arguments["state_dict"]
        if isinstance(state_dict, _AbsentCheckpoint):
            self._without_weights.add(model)
            state_dict.update(model.state_dict())  # its buffers have their values already
            for name, parameter in model.named_parameters(remove_duplicate=False):
                state_dict[name] = invented_weight(parameter, parameter.dtype)
        return rename_old_keys()

    def quantize(self, replace_layers: Callable[[], Any], arguments: Arguments) -> Any:
        if arguments["model"] in self._without_weights:
            quantize_while_loading(self._hooks, arguments["self"])
        return replace_layers()
