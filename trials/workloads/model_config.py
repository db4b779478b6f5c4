"""Fields of a model's config that change its memory and that a trial does not follow: each is refused or noted."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ...devices.device import DeviceKind
from ...runtime import hub
from ...runtime.config_fields import quantization_field
from ...runtime.rounding.quantized import method_of, quantization_refused
from ..errors import BadInput
from ..keys import Keys
from ..records.spec import Generation
from . import routes
from .generation import ELEMENT_BYTES, resolve_generation

# AutoGPTQ, AutoAWQ and ModelOpt have kept their settings in a file beside config.json.
_QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
_PLAIN_CACHES = (None, "dynamic", "hybrid")


def resolve_model(
    keys: Keys,
    notes: list[str],
    *,
    bitsandbytes_on: DeviceKind | None = None,
    check_config: Callable[[dict[str, Any]], object] | None = None,
) -> Generation:
    """`resolve_generation`, for a model whose memory a trial can measure. Refusals come before any weights download.

    A workload that can run a model quantized with bitsandbytes gives the kind of its device as `bitsandbytes_on`.
    One that decides for itself which configs it runs, quantized or not, gives `check_config`.
    """
    name, config = keys.text("model.name", "a hub id or a folder"), keys.get("model.config")
    try:
        if keys.get("model.weights") == "pretrained" or "model.name" in keys.given or not isinstance(config, dict):
            _refuse_overrides(keys)
            folder = _config_folder(name)
            config = hub.read_config(folder)
            _refuse_quantization_file(name, folder, config)
        if check_config:
            check_config(config)
        elif bitsandbytes_on and uses_bitsandbytes(config):
            _require_bitsandbytes(name, config["quantization_config"])
            if bitsandbytes_on == "cpu" or (bitsandbytes_on == "virtual" and keys.get("model.weights") != "random"):
                raise BadInput(
                    f"model.name={name}: bitsandbytes' kernels compute only on a real card. Use a virtual card with "
                    "model.weights=random"
                )
        elif field := quantization_field(config):
            refused = quantization_refused(config, field, "workload=transformers reads only bitsandbytes")
            raise BadInput(f"model.name={name}: {refused}. {routes.for_quantized(config)}")
        generation = resolve_generation(keys, notes)
        notes.extend(_unfollowed_fields(generation, dtype_is_given="dtype" in keys.given))
    except hub.ModelNotFound as error:
        raise BadInput(f"model.name: {error}") from error
    return generation


@functools.cache
def _config_folder(name: str) -> Path:
    return hub.fetch(name, weights=False)


def _refuse_overrides(keys: Keys) -> None:
    for key in keys.given:
        if key == "model.config" or key.startswith("model.config."):
            raise BadInput(
                f"{key} would have no effect: this model's config comes from its config.json. "
                "Change a copy of that file, and give its folder as model.name with model.weights=random"
            )


def uses_bitsandbytes(config: dict[str, Any]) -> bool:
    return method_of(config, "quantization_config") == "bitsandbytes"


def _require_bitsandbytes(name: str, settings: dict[str, Any]) -> None:
    if bool(settings.get("load_in_4bit")) == bool(settings.get("load_in_8bit")):
        raise BadInput(f"model.name={name}: quantization_config must set one of load_in_4bit and load_in_8bit")
    if not all(map(importlib.util.find_spec, ("bitsandbytes", "accelerate"))):
        raise BadInput(f"model.name={name} is quantized with bitsandbytes: `pip install bitsandbytes accelerate`")


def _refuse_quantization_file(name: str, folder: Path, config: dict[str, Any]) -> None:
    file = next((each for each in _QUANTIZATION_FILES if (folder / each).is_file()), None)
    if file and not quantization_field(config):
        raise BadInput(
            f"model.name={name}: {file} is not supported, so the model would be measured as if it were not quantized. "
            "In a copy of the folder, put its settings into config.json as quantization_config, with their quant_method"
        )


def _unfollowed_fields(generation: Generation, *, dtype_is_given: bool) -> Iterator[str]:
    config = generation.config
    saved = str(config.get("dtype") or config.get("torch_dtype"))
    element_bytes = ELEMENT_BYTES[generation.dtype]
    if not dtype_is_given and ELEMENT_BYTES.get(saved, element_bytes) != element_bytes:
        yield (
            f"the model's config says {saved}, which transformers loads by default, and this trial uses "
            f"{generation.dtype}: dtype={saved} measures the model as it was saved"
        )
    if config.get("auto_map"):
        yield "the config's auto_map names the model's own code, which is not run and may need other memory"
    if ignored := list(_decoding_settings(generation)):
        yield f"the model's {', '.join(ignored)} is not followed: a trial decodes greedily, with a KV cache"


def _decoding_settings(generation: Generation) -> Iterator[str]:
    settings: dict[str, Any] = dict(generation.config)
    if generation.folder and Path(generation.folder, "generation_config.json").is_file():
        settings |= hub.read_config(Path(generation.folder), "generation_config.json")
    for key, followed in (
        ("num_beams", (None, 1)),
        ("num_return_sequences", (None, 1)),
        ("use_cache", (None, True)),
        ("cache_implementation", _PLAIN_CACHES),
    ):
        if settings.get(key) not in followed:
            yield f"{key}={settings[key]}"
