"""transformers' `flash_attention_2` where flash-attn is missing. PyTorch has the same kernels, with the same memory."""

from __future__ import annotations

import functools
import importlib.util
import sys
from typing import Any

import torch
from torch import Tensor

from ...devices.on_import import on_import
from ...devices.patching import Arguments, Original, wrap
from ..hooks import Hooks
from .parts import Parts

RELEASES = ("transformers 5.27.1",)

_MODULE, _NAME = "transformers.modeling_utils", "flash_attention_2"
_CHOOSE = "_check_and_adjust_attn_implementation"


def install(parts: Parts) -> None:
    if parts.shapes_only and parts.hooks.measurement.device.capability >= (8, 0):
        on_import(_MODULE, functools.partial(_stand_in, parts.hooks))


def _stand_in(hooks: Hooks) -> None:
    has_registry = hasattr(sys.modules[_MODULE].PreTrainedModel, _CHOOSE)
    if not has_registry or importlib.util.find_spec("flash_attn"):
        return

    @wrap(f"{_MODULE}:PreTrainedModel.{_CHOOSE}", by_name=["attn_implementation"])
    def choose_ours(choose: Original, arguments: Arguments) -> str:
        if arguments["attn_implementation"] != _NAME or not getattr(arguments["self"], "_supports_flash_attn", True):
            return choose()
        hooks.found("own_flash_attention")
        sys.modules[_MODULE].ALL_ATTENTION_FUNCTIONS.register(_NAME, _attend)
        return _NAME


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    **_: Any,
) -> tuple[Tensor, None]:
    """[batch, heads, tokens, size] in, and [batch, tokens, heads, size] out. Masks and windows change no memory."""
    parts, value_size = [query, key, value], value.shape[-1]
    if query.dtype == torch.float32:  # under autocast, or after a norm that PEFT has widened
        half = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled() else torch.bfloat16
        parts = [each.to(half) for each in parts]
    if value_size != query.shape[-1]:
        parts[2] = torch.nn.functional.pad(parts[2], (0, query.shape[-1] - value_size))
    if attention_mask is not None:  # transformers copies the tokens that are not padding, and pads the result again
        parts = [each.clone() for each in parts]
    is_causal = getattr(module, "is_causal", False) and query.shape[2] > 1
    out = torch.ops.aten._scaled_dot_product_flash_attention(*parts, dropout, is_causal)[0].transpose(1, 2)
    return (out if attention_mask is None else out.clone())[..., :value_size], None
