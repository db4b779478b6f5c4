"""transformers' model for a config: without weights, or with those of a checkpoint."""

from __future__ import annotations

import copy
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from transformers.models.auto import modeling_auto as auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING, AutoConfig

from ..config_fields import Config, NotInTransformers, UnsupportedModel

_GENERATING = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")


def _loader_of(config: Config) -> Any:
    family, named = config.get("model_type"), config.get("architectures") or ()
    if not isinstance(family, str) or family not in CONFIG_MAPPING:
        raise NotInTransformers(f"this release of transformers does not know model_type={family!r}")
    if named and not any(str(name).endswith(_GENERATING) for name in named):
        raise NotInTransformers(f"the architecture {named[0]!r} is not a causal language model")
    is_causal = family in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if family in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and ("text_config" in config or not is_causal):
        return auto.AutoModelForImageTextToText  # as it was saved. What text does not need is left out later
    if is_causal:
        return auto.AutoModelForCausalLM
    raise NotInTransformers(f"model_type={family!r} is not a causal language model")


def without_weights(config: Config, dtype: torch.dtype) -> Any:
    loader = _loader_of(config)
    try:
        with torch.device("meta"):
            parsed = AutoConfig.for_model(**copy.deepcopy(dict(config)))
            return loader.from_config(parsed, dtype=dtype, trust_remote_code=False).eval()
    except Exception as error:  # each family checks its config in its own way
        raise UnsupportedModel(f"transformers cannot build a model from this config: {first_line(error)}") from error


def from_checkpoint(config: Config, folder: Path, dtype: torch.dtype, needed: Collection[str]) -> Any:
    """On the CPU. transformers would make up any weight that is missing."""
    options = {"dtype": dtype, "device_map": None, "use_safetensors": True, "trust_remote_code": False}
    try:
        with torch.device("cpu"):
            model, loading = _loader_of(config).from_pretrained(folder, output_loading_info=True, **options)
    except MemoryError:
        raise
    except Exception as error:
        raise UnsupportedModel(f"transformers cannot load {folder}: {first_line(error)}") from error
    if missing := sorted(set(loading["missing_keys"]).intersection(needed)):
        raise UnsupportedModel(f"the checkpoint has no tensor {missing[0]}")
    return model.eval()


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
