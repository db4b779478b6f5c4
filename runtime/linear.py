"""Matrix products with weights. On the CPU they go through oneDNN, with weights kept in its blocked layout:
PyTorch's default path reorders half-precision weights at every call, and on AMD leaves AVX-512 unused."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_onednn: Any = torch.ops.mkldnn
_NO_ACTIVATION = "none", [], ""
_TYPICAL_ROWS = 1024  # a hint for the layout; any number of rows works


def _has_onednn(weight: Tensor) -> bool:
    if not (weight.is_cpu and torch.backends.mkldnn.is_available()):
        return False
    if weight.dtype == torch.float32:
        return True
    return (
        _onednn._is_mkldnn_bf16_supported if weight.dtype == torch.bfloat16 else _onednn._is_mkldnn_fp16_supported
    )()


def pack(weight: Tensor) -> Tensor:
    return (
        _onednn._reorder_linear_weight(weight, _TYPICAL_ROWS) if weight.dim() == 2 and _has_onednn(weight) else weight
    )


def unpack(weight: Tensor) -> Tensor:
    return weight.to_dense() if weight.is_mkldnn else weight


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, add_to: Tensor | None = None) -> Tensor:
    if weight.is_mkldnn:
        out = _onednn._linear_pointwise(x, weight, bias, *_NO_ACTIVATION)
        return out if add_to is None else add_to.add_(out)
    if add_to is None:
        return F.linear(x, weight, bias)
    add_to.addmm_(x, weight.T)
    return add_to if bias is None else add_to.add_(bias)


def table_linear(x: Tensor, table: Tensor) -> Tensor:
    """For the output head, which stays unpacked because it may be the embedding too."""
    if table.dtype == torch.float32 and _has_onednn(table):
        return _onednn._linear_pointwise(x, table, None, *_NO_ACTIVATION)
    return F.linear(x, table)
