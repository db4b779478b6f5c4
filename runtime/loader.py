"""From a name or a config to a model."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any

import torch
from transformers.models.auto.configuration_auto import AutoConfig

from .architecture import Architecture, written_out
from .checkpoint import RandomWeights, Safetensors
from .config_fields import UnsupportedModel, text_config
from .hub import fetch, read_config
from .model import Model, Placement
from .offloaded_model import OffloadedModel
from .outline import Outline
from .tensor_index import TensorIndex

if TYPE_CHECKING:
    from .adapter.model import AdaptedModel


def load_model(
    source: str | PathLike[str] | Mapping[str, Any],
    *,
    device: str | torch.device = "cuda",
    dtype: torch.dtype = torch.bfloat16,
    weight_format: str = "exact",
    random_weights: bool = False,
    num_gpu_layers: int | None = None,
    num_gpu_experts: int | None = None,
    triton: bool = True,
    seed: int = 0,
) -> Model | AdaptedModel:
    """`source` is a hub id, a folder, or a config's contents, which imply random weights.

    `weight_format="int8"` is lossy. A 4-bit checkpoint brings its own format.
    With `num_gpu_layers`, only that many layers stay on the device, and neither the embedding nor the head does.
    `num_gpu_experts` of each layer's experts stay: by default all, or none if layers are offloaded.
    Without `triton`, a card reads rounded weights and KV in plain PyTorch, as the CPU does, and uses no graphs.
    """
    device, folder = torch.device(device), None
    if not isinstance(source, Mapping):
        folder = fetch(str(source), weights=not random_weights)
        source = read_config(folder)
    require_dtype(device, dtype)
    for key, count in (("num_gpu_layers", num_gpu_layers), ("num_gpu_experts", num_gpu_experts)):
        if count is not None and count < 0:
            raise ValueError(f"{key} must be at least 0, not {count}")

    def placement_of(shapes: Architecture | Outline) -> Placement:
        kept_as = shapes.weight_format(weight_format)
        if weight_format not in ("exact", kept_as.name):
            warnings.warn(f"weight_format={weight_format} is ignored: the checkpoint is {kept_as.name}", stacklevel=3)
        experts = shapes.experts if num_gpu_layers is None else 0
        experts = experts if num_gpu_experts is None else min(num_gpu_experts, shapes.experts)
        layers = None if num_gpu_layers is None else min(num_gpu_layers, shapes.layers)
        return Placement(device, dtype, kept_as, layers, experts, triton)

    checkpoint = None if random_weights else folder
    if written_out(source, on_card=device.type == "cuda") is None:
        from .adapter.model import AdaptedModel
        from .adapter.survey import survey_config

        survey = survey_config(source, dtype)
        return AdaptedModel(source, survey, checkpoint, placement_of(survey.outline), seed)

    config = AutoConfig.for_model(**copy.deepcopy(text_config(source)))
    shapes = Architecture.from_config(config.to_dict())
    placement = placement_of(shapes)
    weights = Safetensors(TensorIndex(checkpoint, shapes), device) if checkpoint else RandomWeights(device, seed)
    with torch.inference_mode():
        return (Model if num_gpu_layers is None else OffloadedModel)(config, shapes, weights, placement)


def require_dtype(device: torch.device, dtype: torch.dtype) -> None:
    if dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise UnsupportedModel(f"{dtype} is not supported, only bfloat16, float16 and float32")
    if device.type == "cuda" and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device) < (8, 0):
        raise UnsupportedModel("attention in bfloat16 needs compute capability 8.0: use float16 on this card")
