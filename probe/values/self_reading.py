"""Operators whose kernels read their own results on the host, where they would find nothing."""

from __future__ import annotations

import functools
from typing import Any

import torch

from .operators import OperatorMode

# Their kernels are made of other operators, which get consistent answers once the mode sees them.
_MADE_OF_OPERATORS = (
    "aten::isin",
    "aten::linalg_matrix_exp",
    "aten::linalg_eig",
    "aten::_linalg_eigvals",
    "aten::segment_reduce",
    "aten::_nested_tensor_from_mask",
    "aten::_nested_tensor_from_mask_left_aligned",
)
_LONGEST_FUSED_ROW = 2048


@functools.cache
def reads_its_own_results(operator: Any) -> bool:
    has_kernel = operator._schema.name in _MADE_OF_OPERATORS
    return has_kernel and torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CUDA")


def run_in_sight(mode: OperatorMode, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with mode.on_this_thread():
        return operator._op_dk(torch._C.DispatchKey.CUDA, *args, **kwargs)


def mode_of_long_rows(tensor: torch.Tensor, dim: int = -1, keepdim: bool = False) -> Any:
    """Past the rows that one kernel can hold, PyTorch searches a sorted copy from the host."""
    if not tensor.dim() or tensor.shape[dim] <= _LONGEST_FUSED_ROW:
        return torch.mode(tensor, dim, keepdim)
    _copy = tensor.transpose(dim, -1).contiguous()
    return torch.mode(tensor.narrow(dim, 0, 1), dim, keepdim)
