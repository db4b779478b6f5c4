"""Modules of experts in transformers. Those behind its interface share one layout, so one expert can run alone."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ..config_fields import UnsupportedModel
from ..linear import linear
from ..rounding.formats import Shape

_WEIGHTS = {"gate_up_proj", "up_proj", "down_proj", "gate_up_proj_bias", "up_proj_bias", "down_proj_bias"}


def holds_experts(module: nn.Module) -> bool:
    return hasattr(module, "is_transposed") and hasattr(module, "_apply_gate")


def expert_shapes(module: nn.Module) -> dict[str, Shape]:
    """Of one expert's weights."""
    shapes = {name: tuple(weight.shape[1:]) for name, weight in module.named_parameters()}
    if not _WEIGHTS.issuperset(shapes) or getattr(module, "has_post_expert_norm", False):
        raise UnsupportedModel(f"its {type(module).__name__} has more than two products for each expert")
    return shapes


def one_expert(module: Any, x: Tensor, weights: dict[str, Any]) -> Tensor:
    def product(x: Tensor, name: str) -> Tensor:
        return linear(x, weights[name].T if module.is_transposed else weights[name], weights.get(f"{name}_bias"))

    if "gate_up_proj" in weights:
        return product(module._apply_gate(product(x, "gate_up_proj")), "down_proj")
    return product(module.act_fn(product(x, "up_proj")), "down_proj")
