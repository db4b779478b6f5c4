"""diffusers' `from_pretrained` downloads no weights, for one model or for a whole pipeline."""

from __future__ import annotations

import functools
import weakref
from pathlib import Path
from typing import Any

from ...devices.on_import import on_import
from ...devices.patching import Arguments, Original, wrap
from ..hooks import Hooks
from ..weights.checkpoints import ABSENT, OFFLINE, are_here, note_absence, offload_to_host_only, shards_are_here
from ..weights.weight_recipes import invented_weight, saved_weight
from .bitsandbytes import quantize_while_loading
from .parts import Parts

RELEASES = ("diffusers 0.44.0",)

_MODELS, _PIPELINES = "diffusers.models.modeling_utils", "diffusers.pipelines.pipeline_utils"
_WEIGHTS = ("*.safetensors", "*.bin", "*.ckpt", "*.pt", "*.pth", "*.msgpack")


class _AbsentCheckpoint(dict[str, Any]):
    """A state dict that is filled once its model is known."""


def install(parts: Parts) -> None:
    if parts.shapes_only:
        on_import(_MODELS, functools.partial(_adapt_models, parts.hooks))
        on_import(_PIPELINES, _adapt_pipelines)


def _adapt_models(hooks: Hooks) -> None:
    without_weights: weakref.WeakSet[Any] = weakref.WeakSet()
    offload = functools.partial(offload_to_host_only, hooks)
    wrap(f"{_MODELS}:_determine_device_map", by_name=["model", "device_map", "max_memory"])(offload)

    @wrap(f"{_MODELS}:_fetch_index_file", f"{_MODELS}:_fetch_index_file_legacy", by_name=list(OFFLINE))
    def find_index(find: Original, arguments: Arguments) -> Path | None:
        arguments.update(OFFLINE)
        return index if (index := find()) and shards_are_here(index) else None

    @wrap(f"{_MODELS}:_get_model_file", by_name=["pretrained_model_name_or_path", *OFFLINE])
    def find_file(find: Original, arguments: Arguments) -> str:
        arguments.update(OFFLINE)
        try:
            if are_here([file := find()]):
                return file
        except OSError:
            pass  # the config has been read, so the name is right
        note_absence(hooks, Path(arguments["pretrained_model_name_or_path"], arguments["subfolder"] or ""))
        return ABSENT

    # The first reads one file, and the second shards.
    @wrap(
        f"{_MODELS}:load_state_dict",
        "diffusers.models.model_loading_utils:load_state_dict",
        by_name=["checkpoint_file"],
    )
    def read_file(read: Original, arguments: Arguments) -> dict[str, Any]:
        file = arguments["checkpoint_file"]
        if isinstance(file, dict):
            return file
        if file == ABSENT:
            return _AbsentCheckpoint()
        return {name: saved_weight(tensor) for name, tensor in read().items()}

    @wrap(f"{_MODELS}:ModelMixin._fix_state_dict_keys_on_load", by_name=["self", "state_dict"])
    def fill(rename_old_keys: Original, arguments: Arguments) -> Any:
        model, state_dict = arguments["self"], arguments["state_dict"]
        if isinstance(state_dict, _AbsentCheckpoint):
            without_weights.add(model)
            state_dict.update(model.state_dict())  # its buffers have their values already
            for name, parameter in model.named_parameters(remove_duplicate=False):
                state_dict[name] = invented_weight(parameter)
        return rename_old_keys()

    @wrap("diffusers.quantizers.base:DiffusersQuantizer.preprocess_model", by_name=["self", "model"])
    def quantize(replace_layers: Original, arguments: Arguments) -> Any:
        if arguments["model"] in without_weights:
            quantize_while_loading(hooks, arguments["self"])
        return replace_layers()


def _adapt_pipelines() -> None:
    @wrap(f"{_PIPELINES}:snapshot_download", by_name=["ignore_patterns"])
    def download_without_weights(download: Original, arguments: Arguments) -> str:
        """A pipeline downloads its whole repository before it loads a model."""
        arguments["ignore_patterns"] = [*(arguments["ignore_patterns"] or ()), *_WEIGHTS]
        return download()

    @wrap(f"{_PIPELINES}:_identify_model_variants", by_name=["folder", "variant"])
    def find_variants(find: Original, arguments: Arguments) -> dict[str, str]:
        """The models that have weights of the variant, such as fp16. If none has, all are taken to."""
        if (found := find()) or arguments["variant"] is None:
            return found
        return {config.parent.name: arguments["variant"] for config in Path(arguments["folder"]).glob("*/config.json")}
