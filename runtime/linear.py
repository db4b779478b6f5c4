"""Matrix products with weights. On the CPU they go through oneDNN, with weights kept in its blocked layout:
PyTorch's default path reorders half-precision weights at every call, and on AMD leaves AVX-512 unused.
A CPU that has no half-precision instructions multiplies in fp32 and rounds the result."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .rounding.rounded import Rounded

_onednn: Any = torch.ops.mkldnn
_NO_ACTIVATION = "none", [], ""
_TYPICAL_ROWS = 1024  # a hint for the layout; any number of rows works
_WIDENED_ROWS = 16  # from here on, converting the weights costs less than emulating half precision


def _onednn_dtypes() -> tuple[torch.dtype, ...]:
    if not torch.backends.mkldnn.is_available():
        return ()
    halves = {torch.bfloat16: _onednn._is_mkldnn_bf16_supported(), torch.float16: _onednn._is_mkldnn_fp16_supported()}
    return torch.float32, *(dtype for dtype, supported in halves.items() if supported)


_PACKED_DTYPES = _onednn_dtypes()


def _has_onednn(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype in _PACKED_DTYPES


def pack(weight: Tensor) -> Tensor:
    return (
        _onednn._reorder_linear_weight(weight, _TYPICAL_ROWS) if weight.dim() == 2 and _has_onednn(weight) else weight
    )


def is_packed(weight: Tensor | Rounded | None) -> bool:
    return isinstance(weight, Tensor) and weight.is_mkldnn


def linear(x: Tensor, weight: Tensor | Rounded, bias: Tensor | None = None, add_to: Tensor | None = None) -> Tensor:
    if isinstance(weight, Rounded):
        if len(x) == 1:
            return weight.kernels.product(x, weight, bias, add_to)
        x, weight = weight.in_its_order(x), weight.widened()  # many rows share the cost
    if weight.is_mkldnn:
        out = _onednn._linear_pointwise(x, weight, bias, *_NO_ACTIVATION)
        return out if add_to is None else add_to.add_(out)
    if weight.is_cpu and weight.dtype not in _PACKED_DTYPES and len(x) >= _WIDENED_ROWS:
        out = F.linear(x.float(), weight.float(), None if bias is None else bias.float())
        return out.to(x.dtype) if add_to is None else add_to.add_(out)
    if add_to is None:
        return F.linear(x, weight, bias)
    add_to.addmm_(x, weight.T)
    return add_to if bias is None else add_to.add_(bias)


def gated(gate_up: Tensor, activation: str) -> Tensor:
    """The middle of an MLP: [n, 2 * mlp] -> [n, mlp]. It may write over its input."""
    gate, up = gate_up.chunk(2, -1)
    return (F.silu(gate, inplace=True) if activation == "silu" else F.gelu(gate, approximate="tanh")).mul_(up)


def table_linear(x: Tensor, table: Tensor) -> Tensor:
    """For the output head, which stays unpacked because it may be the embedding too."""
    if table.dtype == torch.float32 and _has_onednn(table):
        return _onednn._linear_pointwise(x, table, None, *_NO_ACTIVATION)
    return F.linear(x, table)
