"""transformers 5 loads a model with no download of weights, and levers reach the `Trainer` of 4 or 5.

Its own loader still puts each tensor on the card. Levers hear of each `Trainer` that is made, and change its arguments.
They also learn whether those came from flags or from a file.
"""

from __future__ import annotations

import dataclasses
import dis
import functools
import inspect
import os
import sys
import weakref
from collections import ChainMap
from typing import Any

import torch
from torch import Tensor

from ...devices.on_import import on_import
from ...devices.patching import Arguments, Original, wrap
from ..hooks import Hooks
from ..levers.job import Job
from ..levers.keys import FLAGS, OVERRIDES, Key, is_overridden, is_the_command_line
from ..weights.checkpoints import ABSENT, OFFLINE, are_here, note_absence, offload_to_host_only, outline_of
from ..weights.weight_recipes import invented_weight, saved_weight
from .bitsandbytes import quantize_while_loading
from .parts import Parts

RELEASES = ("transformers 5.27.1",)

_MODULE = "transformers.modeling_utils"


def install(parts: Parts) -> None:
    if parts.shapes_only:
        on_import(_MODULE, functools.partial(_adapt_loader, parts.hooks))
    if parts.levers:
        _tell_levers(parts.levers)
        _follow_arguments(parts.levers)


def saved_layout(model: Any) -> dict[str, Tensor]:
    """Meta tensors, named and shaped as `save_pretrained` would write those of this unquantized model."""
    from transformers.core_model_loading import revert_weight_conversion

    tensors = model.state_dict(keep_vars=True)
    layout = {name: outline_of(tensors[name]) for name in tensors if name not in model.all_tied_weights_keys}
    return revert_weight_conversion(model, layout)


def _adapt_loader(hooks: Hooks) -> None:
    if sys.modules["transformers"].__version__.startswith("4."):
        return
    from safetensors.torch import load_file

    before_quantizing: weakref.WeakKeyDictionary[Any, dict[str, Tensor]] = weakref.WeakKeyDictionary()
    offload = functools.partial(offload_to_host_only, hooks)
    wrap(f"{_MODULE}:_get_device_map", by_name=["model", "device_map", "max_memory"])(offload)
    finding = ("pretrained_model_name_or_path", "gguf_file", "is_remote_code", "transformers_explicit_filename")

    @wrap(f"{_MODULE}:_get_resolved_checkpoint_files", by_name=[*finding, "download_kwargs"])
    def find_files(find: Original, arguments: Arguments) -> Any:
        name, filename = arguments["pretrained_model_name_or_path"], arguments["transformers_explicit_filename"] or ""
        # An adapter is small, and a GGUF file holds the config too.
        if name is None or arguments["gguf_file"] or filename.startswith("adapter_model"):
            return find()
        arguments["download_kwargs"] = {**(arguments["download_kwargs"] or {}), **OFFLINE}
        arguments["is_remote_code"] = True  # or it may ask the hub to convert the checkpoint
        try:
            files, index = find()
            if files and are_here(files):
                return files, index
        except OSError:
            pass  # the config has been read, so the name is right
        note_absence(hooks, name)
        return [ABSENT], None

    @wrap(f"{_MODULE}:_get_dtype", by_name=["dtype", "checkpoint_files", "config", "hf_quantizer"])
    def choose_dtype(choose: Original, arguments: Arguments) -> Any:
        if ABSENT in (arguments["checkpoint_files"] or ()):
            if arguments["dtype"] == "auto" and arguments["config"].dtype is None:
                arguments["dtype"] = torch.float32
                hooks.found("assumed_dtype")
            if arguments["hf_quantizer"]:
                quantize_while_loading(hooks, arguments["hf_quantizer"])
        return choose()

    @wrap("transformers.quantizers.base:HfQuantizer.preprocess_model", by_name=["model"])
    def keep_layout(replace_layers: Original, arguments: Arguments) -> Any:
        if ABSENT in (arguments["kwargs"].get("checkpoint_files") or ()):
            before_quantizing[arguments["model"]] = saved_layout(arguments["model"])
            arguments["kwargs"]["checkpoint_files"] = None
        return replace_layers()

    @wrap(f"{_MODULE}:PreTrainedModel._load_pretrained_model", by_name=["model", "state_dict"])
    def fill(load: Original, arguments: Arguments) -> Any:
        model, files = arguments["model"], arguments["checkpoint_files"] or ()
        if ABSENT in files:
            layout = before_quantizing.pop(model, None) or saved_layout(model)
            arguments["state_dict"] = {name: invented_weight(like) for name, like in layout.items()}
        elif arguments["state_dict"] is None and files and all(str(file).endswith(".safetensors") for file in files):
            saved = (item for file in files for item in load_file(file).items())
            arguments["state_dict"] = {name: saved_weight(tensor) for name, tensor in saved}
        return load()

    @wrap(f"{_MODULE}:PreTrainedModel.set_use_kernels", by_name=["use_kernels", "kernel_config"])
    def use_own_layers(swap_layers: Original, arguments: Arguments) -> None:
        """By default it downloads compiled kernels for a model on a card, which needs the hub to be in reach."""
        if arguments["use_kernels"] and arguments["kernel_config"] is None and "USE_HUB_KERNELS" not in os.environ:
            arguments["use_kernels"] = False
            hooks.found("no_hub_kernels")
        swap_layers()


def _tell_levers(job: Job) -> None:
    @wrap("transformers.trainer:Trainer.__init__", lazily=True)
    def tell_then_initialize(initialize: Original, *args: Any, **kwargs: Any) -> None:
        # Not `by_name`: it passes on defaults, and transformers 4 makes `processing_class` of a `tokenizer` too.
        named = dict(zip(inspect.signature(initialize).parameters, args, strict=False)) | kwargs
        if (arguments := named.get("args")) is not None:
            for call in job.on_trainer if named.get("model") is not None else ():
                call(named["model"], arguments)
            if named.get("optimizers", (None,))[0] is None and not named.get("optimizer_cls_and_kwargs"):
                for choose in job.on_trainers_optimizer:
                    choose(arguments)
        initialize(*args, **kwargs)


def _follow_arguments(job: Job) -> None:
    """Finds where TrainingArguments come from, and tells of their keys before anything is worked out from them."""
    reader, parser_class = job.reader, "transformers.hf_argparser:HfArgumentParser"
    parsing: list[str | None] = []  # the source of the parser that is at work

    def parse_from(source: str | None, parse: Original, tell: Any = lambda: None) -> Any:
        arguments_class = getattr(sys.modules.get("transformers.training_args"), "TrainingArguments", None)
        reader.trainers = getattr(arguments_class, "__dataclass_fields__", ())
        parsing.append(source)
        try:
            tell()
            return parse()
        finally:
            parsing.pop()
            reader.trainers = ()

    @wrap(f"{parser_class}.parse_args_into_dataclasses", by_name=["args"], lazily=True)
    def parse_flags(parse: Original, arguments: Arguments) -> Any:
        return parse_from(FLAGS if is_the_command_line(arguments["args"]) else None, parse)

    @wrap(f"{parser_class}.parse_json_file", by_name=["json_file"], lazily=True)
    def parse_json(parse: Original, arguments: Arguments) -> Any:
        return parse_from(os.path.relpath(arguments["json_file"]), parse)

    @wrap(f"{parser_class}.parse_dict", by_name=["args"], lazily=True)
    def parse_dict(parse: Original, arguments: Arguments) -> Any:
        given = arguments["args"] = dict(arguments["args"])
        files = [file for file, path, keys in reader.sections if keys and not path and keys.keys() <= given.keys()]
        source = OVERRIDES if files and any(map(is_overridden, given)) else next(iter(parsing + files), None)
        fields = [field for kind in arguments["self"].dataclass_types for field in dataclasses.fields(kind)]
        values = ChainMap(given, {field.name: field.default for field in fields})  # a change goes to the first
        keys = [Key(name, values, name) for name in values]
        return parse_from(source, parse, lambda: source and reader.tell(source, keys))

    @wrap("transformers.training_args:TrainingArguments.__post_init__", lazily=True)
    def tell_then_derive(derive: Original, arguments: Any) -> None:
        source, path = parsing[-1] if parsing else None, ""
        if not parsing and _is_given_a_mapping(arguments):
            names = arguments.__dataclass_fields__.keys()
            sections = ((file, path) for file, path, keys in reader.sections if len(keys) > 1 and keys.keys() <= names)
            source, path = next(sections, (None, ""))
        if source:
            job.origin.update({"keys_in": source} | ({"section": path} if path else {}))
        dashes, pair = "--" if source == FLAGS else "", ("per_device_train_batch_size", "gradient_accumulation_steps")
        reader.tell(source, [Key(f"{dashes}{path}{name}", vars(arguments), name) for name in pair])
        derive(arguments)


def _is_given_a_mapping(arguments: Any) -> bool:
    """Whether they are being made by a call with `**`."""
    frame, caller = sys._getframe(), None
    while frame.f_back:
        if frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is arguments:
            caller = frame.f_back
        frame = frame.f_back
    return caller is not None and dis.opname[caller.f_code.co_code[caller.f_lasti]] == "CALL_FUNCTION_EX"
