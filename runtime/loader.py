"""From a name or a config to a model."""

from __future__ import annotations

from collections.abc import Mapping
from os import PathLike
from typing import Any

import torch
from transformers.models.auto.configuration_auto import AutoConfig

from .architecture import Architecture, UnsupportedModel
from .checkpoint import RandomWeights, Safetensors
from .hub import fetch, read_config
from .model import Model
from .offloaded_model import OffloadedModel
from .tensor_index import TensorIndex


def load_model(
    source: str | PathLike[str] | Mapping[str, Any],
    *,
    device: str | torch.device = "cuda",
    dtype: torch.dtype = torch.bfloat16,
    random_weights: bool = False,
    num_gpu_layers: int | None = None,
    seed: int = 0,
) -> Model:
    """`source` is a hub id, a folder, or a config's contents, which imply random weights.

    With `num_gpu_layers`, only that many layers stay on the device, and neither the embedding nor the head does.
    """
    device, folder = torch.device(device), None
    if not isinstance(source, Mapping):
        folder = fetch(str(source), weights=not random_weights)
        source = read_config(folder)
    Architecture.from_config(source)  # refuses other families by name, before transformers sees them
    config = AutoConfig.for_model(**source)
    shapes = Architecture.from_config(config.to_dict())
    if dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise UnsupportedModel(f"{dtype} is not supported, only bfloat16, float16 and float32")
    if num_gpu_layers is not None and num_gpu_layers < 0:
        raise ValueError(f"num_gpu_layers must be at least 0, not {num_gpu_layers}")
    if device.type == "cuda":
        shapes.require_cuda_head_size()
        if dtype == torch.bfloat16 and torch.cuda.get_device_capability(device) < (8, 0):
            raise UnsupportedModel("attention in bfloat16 needs compute capability 8.0: use float16 on this card")
    weights = Safetensors(TensorIndex(folder, shapes)) if folder and not random_weights else RandomWeights(device, seed)
    with torch.inference_mode():
        if num_gpu_layers is None:
            return Model(config, weights, device, dtype)
        return OffloadedModel(config, weights, device, dtype, num_gpu_layers)
