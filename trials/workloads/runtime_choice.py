"""Which code and schedule of our runtime a model gets, or why it gets none."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...runtime import Architecture, Settings, UnsupportedModel
from ...runtime.architecture import written_out
from ...runtime.outline import Outline
from ...runtime.rounding.formats import KV_FORMATS, WEIGHT_FORMATS
from ...runtime.rounding.quantized import Quantized
from ...runtime.settings import SCHEDULES
from ...runtime.tensor_index import TensorIndex, weight_files
from ..errors import BadInput
from ..keys import Keys
from ..records.spec import Generation, TrialSpec
from . import routes
from .generation import ELEMENT_BYTES, MOST_TOKENS
from .outlines import outline_of

_SCHEDULE_KEYS = {"runtime", "runtime.schedule"}


def shapes_of(config: dict[str, Any], keys: Keys, spec: TrialSpec) -> Architecture | Outline:
    try:
        on_card = spec.device.kind != "cpu"
        return written_out(config, on_card=on_card) or outline_of(config, keys.choice("dtype", ELEMENT_BYTES))
    except UnsupportedModel as error:
        route = f". {routes.for_quantized(config)}" if isinstance(error, Quantized) else ""
        raise BadInput(f"model.name={keys.get('model.name')}: {error}{route}") from error


def settings_for(config: dict[str, Any], keys: Keys, spec: TrialSpec) -> Settings:
    """With no `runtime=` given, a model that `layerwise` cannot run gets `streaming`."""
    settings, shapes = _settings(keys), shapes_of(config, keys, spec)
    if isinstance(shapes, Outline) and settings.schedule == "layerwise" and _SCHEDULE_KEYS.isdisjoint(keys.given):
        settings = replace(settings, schedule="streaming")
    try:
        shapes.require_settings(settings)
        shapes.weight_format(keys.choice("weight_format", WEIGHT_FORMATS))
    except UnsupportedModel as error:
        raise BadInput(f"model.name={keys.get('model.name')}: {error}") from error
    return settings


def about_outline(outline: Outline, settings: Settings, keys: Keys) -> Iterator[str]:
    if settings.schedule != keys.get("runtime.schedule"):
        keys.config["runtime"]["schedule"] = settings.schedule
        yield (
            f"runtime={settings.schedule} was chosen: this {outline.family} model runs through transformers' own "
            "layers, which take a chunk at a time"
        )
    if outline.kept_kv:
        yield (
            f"{len(outline.kept_kv)} layers share their KV or work on it outside attention, so theirs stays on the "
            "card, exact, whatever num_gpu_blocks and kv_format say"
        )


def check_checkpoint(generation: Generation, folder: Path, shapes: Architecture | Outline) -> None:
    try:
        if isinstance(shapes, Architecture):
            TensorIndex(folder, shapes)
        else:
            weight_files(folder)
    except UnsupportedModel as error:
        raise BadInput(f"model.name={generation.model}: {error}") from error


def _settings(keys: Keys) -> Settings:
    schedule, kv_format = keys.choice("runtime.schedule", SCHEDULES), keys.choice("kv_format", KV_FORMATS)
    if schedule == "concat" and kv_format != "exact":
        raise BadInput(f"kv_format={kv_format}: runtime=concat keeps KV exact. Use any other runtime")
    settings = Settings(
        schedule=schedule,
        chunk=keys.get("chunk"),
        num_kv_buffers=keys.whole("num_kv_buffers", 1, 64),
        block_size=keys.whole("block_size", 1, MOST_TOKENS),
        preallocate_output=keys.flag("runtime.preallocate_output"),
        chunk_rope=keys.flag("runtime.chunk_rope"),
        compile=keys.flag("runtime.compile"),
        kv_format=kv_format,
        graphs=_wants_graphs(keys),
    )
    if schedule == "streaming":
        return replace(settings, slot_tokens=keys.whole("runtime.slot_tokens", 1, MOST_TOKENS))
    return settings


def _wants_graphs(keys: Keys) -> bool:
    if (value := keys.get("runtime.graphs")) is not False and value not in ("auto", None):
        raise keys.refuse("runtime.graphs", "auto or false")
    return value == "auto"
