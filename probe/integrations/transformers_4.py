"""`from_pretrained` of transformers 4, with no download of weights.

Its loader changes from release to release, but each reads a folder through safetensors. So it gets a folder with the
model's config and an empty checkpoint, and the calls that open that file are answered here.
"""

from __future__ import annotations

import functools
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...devices.on_import import on_import
from ...devices.patching import Arguments, Original, wrap
from ..hooks import Hooks
from ..weights.checkpoints import are_here, note_absence, offload_to_host_only, outline_of, shards_are_here
from ..weights.weight_recipes import invented_weight, saved_weight
from .bitsandbytes import quantize_while_loading
from .parts import Parts

RELEASES = ("transformers 4.44.2", "transformers 4.57.6")

_MODULE = "transformers.modeling_utils"
_CHECKPOINT = "model.safetensors"
_WEIGHTS = (_CHECKPOINT, "pytorch_model.bin")
_HUB_OPTIONS = ("cache_dir", "revision", "token", "proxies", "subfolder", "local_files_only")
_TYPE_NAMES = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "int64": "I64", "bool": "BOOL"}


def install(parts: Parts) -> None:
    if parts.shapes_only:
        on_import(_MODULE, functools.partial(_adapt_loader, parts.hooks))


def _adapt_loader(hooks: Hooks) -> None:
    if not sys.modules["transformers"].__version__.startswith("4."):
        return
    loader = _Loader(hooks)
    wrap(f"{_MODULE}:PreTrainedModel.from_pretrained", by_name=[])(loader.load_from)
    wrap(f"{_MODULE}:PreTrainedModel._load_pretrained_model", by_name=["model", "state_dict"])(loader.fill)
    wrap("transformers.quantizers.base:HfQuantizer.preprocess_model", by_name=["self", "model"])(loader.quantize)
    wrap(f"{_MODULE}:safe_open")(loader.open)
    if hasattr(sys.modules[_MODULE], "safe_load_file"):
        wrap(f"{_MODULE}:safe_load_file")(loader.read)
    if hasattr(sys.modules[_MODULE], "infer_auto_device_map"):  # it comes with Accelerate

        @wrap(f"{_MODULE}:infer_auto_device_map", by_name=["model"])
        def offload(choose: Original, arguments: Arguments) -> Any:
            as_given = {"device_map": "auto", "max_memory": loader.max_memory}  # this call's has the host filled in
            return offload_to_host_only(hooks, choose, arguments | as_given)


class _Slice:
    def __init__(self, like: Tensor, device: Any) -> None:
        self._like, self._device = like, device

    def get_shape(self) -> list[int]:
        return list(self._like.shape)

    def get_dtype(self) -> str:
        return _TYPE_NAMES.get(str(self._like.dtype).removeprefix("torch."), "U8")

    def __getitem__(self, part: Any) -> Tensor:
        return invented_weight(self._like[part]).to(self._device)


class _OpenCheckpoint:
    """As `safetensors.safe_open` returns it."""

    def __init__(self, layout: dict[str, Tensor], device: Any) -> None:
        self._layout, self._device = layout, device

    def __enter__(self) -> _OpenCheckpoint:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def metadata(self) -> dict[str, str]:
        return {"format": "pt"}

    def keys(self) -> list[str]:
        return sorted(self._layout)

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self._layout[name], self._device)

    def get_tensor(self, name: str) -> Tensor:
        return self.get_slice(name)[...]


def _layout_of(model: Any, saved_dtype: str | None) -> dict[str, Tensor]:
    """Meta tensors, named and shaped as `save_pretrained` would write them: tied weights come once."""
    model.tie_weights()
    layout, seen = {}, set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in seen:
            seen.add(id(tensor))
            # Some releases convert a weight on the card, so the type that it was saved in counts towards the peak.
            dtype = getattr(torch, saved_dtype) if saved_dtype and tensor.is_floating_point() else tensor.dtype
            layout[name] = outline_of(tensor).to(dtype)
    return layout


def _find(name: str, file: str, options: dict[str, Any]) -> str | None:
    try:
        return sys.modules["transformers.utils"].cached_file(name, file, **options)
    except OSError:
        return None


def _has_weights(name: str, variant: str | None, options: dict[str, Any]) -> bool:
    find = functools.partial(_find, name, options=options | {"local_files_only": True})
    for stem, suffix in map(os.path.splitext, _WEIGHTS):
        part = f".{variant}" if variant else ""
        if (file := find(f"{stem}{part}{suffix}")) and are_here([file]):
            return True
        if (index := find(f"{stem}{suffix}.index{part}.json")) and are_here([index]):
            return shards_are_here(index)
    return False


class _Loader:
    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self._absent: str | None = None  # the empty file, while a model without weights loads
        self._saved_dtype: str | None = None  # as its config names it
        self._layout: dict[str, Tensor] = {}  # once that model is known
        self.max_memory: list[Any] = []  # the devices that the latest call named

    def load_from(self, load: Callable[[], Any], arguments: Arguments) -> Any:
        name, given = arguments["pretrained_model_name_or_path"], arguments["kwargs"]
        settings = arguments | given
        self.max_memory = list(settings.get("max_memory") or ())
        options = {key: settings[key] for key in _HUB_OPTIONS if settings.get(key)}
        if name is None or os.path.isfile(name) or settings.get("gguf_file") or settings.get("state_dict"):
            return load()
        config = _find(name := str(name), "config.json", options)
        if not config or _has_weights(name, settings.get("variant"), options):
            return load()
        note_absence(self._hooks, name)
        saved = json.loads(Path(config).read_bytes())
        saved_dtype = saved.get("torch_dtype") or saved.get("dtype")
        if "auto" in (given.get("torch_dtype"), given.get("dtype")) and not saved_dtype:
            self._hooks.found("assumed_dtype")
        with self._folder_for(saved_dtype, config, _find(name, "generation_config.json", options)) as folder:
            arguments.update(pretrained_model_name_or_path=folder, use_safetensors=True)
            given.update(subfolder="", variant=None)
            loaded = load()
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model.name_or_path = model.config.name_or_path = name
        return loaded

    @contextmanager
    def _folder_for(self, saved_dtype: str | None, *configs: str | None) -> Iterator[str]:
        outer = self._absent, self._saved_dtype, self._layout  # a model may load another as it is built
        with tempfile.TemporaryDirectory() as folder:
            for config in filter(None, configs):
                os.symlink(os.path.abspath(config), Path(folder, os.path.basename(config)))
            Path(folder, _CHECKPOINT).touch()
            self._absent, self._saved_dtype, self._layout = os.path.join(folder, _CHECKPOINT), saved_dtype, {}
            try:
                yield folder
            finally:
                self._absent, self._saved_dtype, self._layout = outer

    def open(self, open_file: Callable[..., Any], file: Any, *args: Any, **kwargs: Any) -> Any:
        if str(file) != self._absent:
            return open_file(file, *args, **kwargs)
        # Before the model is built, only the type of its weights is asked for.
        return _OpenCheckpoint(self._layout or {"weight": torch.empty(1, device="meta")}, kwargs.get("device", "cpu"))

    def read(self, read_file: Callable[..., dict[str, Tensor]], file: Any, *args: Any, **kwargs: Any) -> Any:
        if str(file) != self._absent:
            return {name: saved_weight(tensor) for name, tensor in read_file(file, *args, **kwargs).items()}
        checkpoint = self.open(read_file, file)
        return {name: checkpoint.get_tensor(name) for name in checkpoint.keys()}  # noqa: SIM118 - it is no dict

    def quantize(self, replace_layers: Callable[[], Any], arguments: Arguments) -> Any:
        if self._absent:
            self._layout = _layout_of(arguments["model"], self._saved_dtype)
            quantize_while_loading(self._hooks, arguments["self"])
        return replace_layers()

    def fill(self, load: Callable[[], Any], arguments: Arguments) -> Any:
        if self._absent:
            self._layout = self._layout or _layout_of(arguments["model"], self._saved_dtype)
            if "loaded_keys" in arguments:
                arguments["loaded_keys"] = sorted(self._layout)
            if arguments["state_dict"] is not None:
                arguments["state_dict"] = self.read(dict, self._absent)
        return load()
