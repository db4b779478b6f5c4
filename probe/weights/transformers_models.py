"""transformers' `from_pretrained`, with no download of weights. Its own loader still puts each tensor on the card."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from ..hooks import Hooks
from .checkpoints import ABSENT, are_here, note_absence, offload_to_host_only, quantize_while_loading, whole_shape
from .weight_recipes import invented_weight, saved_weight
from .wrapping import Arguments, wrap

_MODULE = "transformers.modeling_utils"


def saved_layout(model: Any) -> dict[str, Tensor]:
    """Meta tensors, named and shaped as `save_pretrained` would write those of this unquantized model."""
    layout = {
        name: torch.empty(whole_shape(tensor), dtype=tensor.dtype, device="meta")
        for name, tensor in model.state_dict(keep_vars=True).items()
        if name not in model.all_tied_weights_keys
    }
    return revert_weight_conversion(model, layout)


def install(hooks: Hooks) -> None:
    loader = _Loader(hooks)
    finding = ("pretrained_model_name_or_path", "gguf_file", "is_remote_code", "transformers_explicit_filename")
    wrap(hooks, _MODULE, "_get_resolved_checkpoint_files", (*finding, "download_kwargs"), loader.find_files)
    wrap(hooks, _MODULE, "_get_dtype", ("dtype", "checkpoint_files", "config", "hf_quantizer"), loader.choose_dtype)
    wrap(hooks, _MODULE, "_get_device_map", ("model", "device_map"), functools.partial(offload_to_host_only, hooks))
    wrap(hooks, _MODULE, "PreTrainedModel._load_pretrained_model", ("model", "state_dict"), loader.load)
    wrap(hooks, "transformers.quantizers.base", "HfQuantizer.preprocess_model", ("model",), loader.keep_layout)
    own_layers = functools.partial(_use_own_layers, hooks)
    wrap(hooks, _MODULE, "PreTrainedModel.set_use_kernels", ("use_kernels", "kernel_config"), own_layers)


def _use_own_layers(hooks: Hooks, swap_layers: Callable[[], None], arguments: Arguments) -> None:
    """By default transformers downloads compiled kernels for a model on a card, which needs the hub to be in reach."""
    if arguments["use_kernels"] and arguments["kernel_config"] is None and "USE_HUB_KERNELS" not in os.environ:
        arguments["use_kernels"] = False
        hooks.found("no_hub_kernels")
    swap_layers()


class _Loader:
    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self._before_quantizing: weakref.WeakKeyDictionary[Any, dict[str, Tensor]] = weakref.WeakKeyDictionary()

    def find_files(self, find: Callable[[], Any], arguments: Arguments) -> Any:
        name, filename = arguments["pretrained_model_name_or_path"], arguments["transformers_explicit_filename"] or ""
        # An adapter is small, and a GGUF file holds the config too.
        if name is None or arguments["gguf_file"] or filename.startswith("adapter_model"):
            return find()
        offline = {"local_files_only": True, "force_download": False}
        arguments["download_kwargs"] = {**(arguments["download_kwargs"] or {}), **offline}
        arguments["is_remote_code"] = True  # or it may ask the hub to convert the checkpoint
        try:
            files, index = find()
            if files and are_here(files):
                return files, index
        except OSError:
            pass  # the config has been read, so the name is right
        note_absence(self._hooks, name)
        return [ABSENT], None

    def choose_dtype(self, choose: Callable[[], Any], arguments: Arguments) -> Any:
        if ABSENT in (arguments["checkpoint_files"] or ()):
            if arguments["dtype"] == "auto" and arguments["config"].dtype is None:
                arguments["dtype"] = torch.float32
                self._hooks.found("assumed_dtype")
            if arguments["hf_quantizer"]:
                quantize_while_loading(self._hooks, arguments["hf_quantizer"])
        return choose()

    def keep_layout(self, replace_layers: Callable[[], Any], arguments: Arguments) -> Any:
        if ABSENT in (arguments["kwargs"].get("checkpoint_files") or ()):
            self._before_quantizing[arguments["model"]] = saved_layout(arguments["model"])
            arguments["kwargs"]["checkpoint_files"] = None
        return replace_layers()

    def load(self, load: Callable[[], Any], arguments: Arguments) -> Any:
        model, files = arguments["model"], arguments["checkpoint_files"] or ()
        if ABSENT in files:
            layout = self._before_quantizing.pop(model, None) or saved_layout(model)
            arguments["state_dict"] = {name: invented_weight(like, like.dtype) for name, like in layout.items()}
        elif arguments["state_dict"] is None and files and all(str(file).endswith(".safetensors") for file in files):
            saved = (item for file in files for item in load_file(file).items())
            arguments["state_dict"] = {name: saved_weight(tensor) for name, tensor in saved}
        return load()
