"""`offloaded_cache`, for the user's own model and its own `generate`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..config_fields import UnsupportedModel
from ..holder import Holder
from ..loader import require_dtype
from ..settings import Settings
from .cache import OffloadedCache
from .interface_check import positions
from .survey import survey_model

_TOKEN_AXES = {"input_ids": 1, "inputs_embeds": 1, "position_ids": -1, "cache_position": -1}
_TOKEN_AXES |= {"token_type_ids": -1, "mm_token_type_ids": -1}


def offloaded_cache(model: Any, settings: Settings, max_tokens: int) -> OffloadedCache:
    """A cache for `model.generate`, for one sequence of at most `max_tokens` tokens.

    Given this cache, the model takes its prompt in chunks, and KV beyond `settings.num_gpu_blocks` lives on the host.
    Given any other, it works as before. The schedule is `streaming`, unless it is `gpu_only`.
    """
    model = getattr(model, "_orig_mod", model)  # under torch.compile
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # under PEFT
    if max_tokens < 1:
        raise ValueError(f"max_tokens must be at least 1, not {max_tokens}")
    if settings.schedule == "layerwise":  # the default
        settings = replace(settings, schedule="streaming")
    device = _device_of(model)
    require_dtype(device, model.dtype)
    survey = survey_model(model)
    survey.outline.require_settings(settings)
    for name, wrapper in (("forward", _forward), ("prepare_inputs_for_generation", _prepare_inputs)):
        if getattr(own := getattr(model, name), "func", None) is not wrapper:
            setattr(model, name, functools.update_wrapper(functools.partial(wrapper, model, own), own))
    with torch.inference_mode(False), torch.no_grad():
        return OffloadedCache(model, survey, Holder(device, model.dtype, triton=True), settings, max_tokens)


def _device_of(model: Any) -> torch.device:
    """Where it computes. Weights that Accelerate offloads are on the meta device."""
    devices = {weight.device for weight in model.parameters() if not weight.is_meta}
    if len(devices) != 1:
        places = ", ".join(sorted(map(str, devices))) or "no device"
        raise UnsupportedModel(f"an offloaded cache needs a model on one device, and this one is on {places}")
    return devices.pop()


def _cache_among(*values: object) -> OffloadedCache | None:
    return next((each for each in values if isinstance(each, OffloadedCache)), None)


def _prepare_inputs(
    _model: Any, prepare: Callable[..., dict[str, Any]], /, *args: Any, **kwargs: Any
) -> dict[str, Any]:
    """Phi drops its cache when its RoPE changes, to start again. Ours then starts again too."""
    inputs = prepare(*args, **kwargs)
    for name, cache in kwargs.items():
        if isinstance(cache, OffloadedCache) and _cache_among(*inputs.values()) is None:
            cache.reset()
            inputs[name] = cache
    return inputs


def _forward(model: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (cache := _cache_among(*args, *kwargs.values())) is None:
        return forward(*args, **kwargs)
    if cache.model is not model:
        raise ValueError("this offloaded cache was made for another model")
    names = inspect.signature(forward).parameters
    inputs = dict(zip(names, args, strict=False)) | kwargs
    inputs = {name: value for name, value in inputs.items() if value is not None}
    new = _checked_tokens(inputs)
    inputs, tokens, kept = positions(names, cache.length, new) | inputs, new.shape[1], inputs.get("logits_to_keep", 0)
    inputs.pop("attention_mask", None)
    as_tuple = inputs.get("return_dict") is False
    output: Any = None
    logits: list[Tensor] = []
    for chunk in cache.chunks(tokens):
        count = chunk.stop - chunk.start
        parts = {
            name: inputs[name].narrow(axis, chunk.start - tokens, count)
            for name, axis in _TOKEN_AXES.items()
            if name in inputs
        }
        with torch.no_grad(), cache.step(chunk, tokens):
            output = forward(**inputs | parts | {"return_dict": True})
        logits = [torch.cat((*logits, output.logits), 1)[:, -kept:]] if kept else [*logits, output.logits]
    output.logits = logits[0] if len(logits) == 1 else torch.cat(logits, 1)
    return output.to_tuple() if as_tuple else output


def _checked_tokens(inputs: dict[str, Any]) -> Tensor:
    """The call's new ids or embeddings, if chunks can give what it asks for."""
    for name, value in inputs.items():
        is_followed = name in (*_TOKEN_AXES, "attention_mask") or isinstance(value, int | OffloadedCache)
        if not is_followed or (name.startswith("output_") and value) or (name == "use_cache" and not value):
            raise ValueError(f"an offloaded cache serves only the generation of text, so it does not take this {name}")
    new = inputs["input_ids" if "input_ids" in inputs else "inputs_embeds"]
    batch, tokens = new.shape[:2]
    if batch != 1 or not tokens:
        raise ValueError(
            f"an offloaded cache takes one sequence with new tokens, not {batch} of {tokens}: use no beams"
        )
    mask = inputs.get("attention_mask")
    if mask is not None and (not isinstance(mask, Tensor) or mask.dim() != 2 or not mask.all()):
        raise ValueError("an offloaded cache takes no padding, and no attention_mask but one of all ones")
    return new
