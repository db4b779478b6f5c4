"""Upper estimates of the scratch memory that operators take on a card, and not on the virtual GPU.

They lie above what an H100 took for each case of `benchmarks/card/operators.py`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...devices.units import MIB
from ..values.host_values import HostValues
from ..values.operators import tensors_in

_INDEX_BYTES = 8
_SOLVER_BYTES = 160 * MIB  # cuSOLVER's handle and kernels, and a workspace for cuBLAS
_RECURRENT_BYTES = 256 * MIB


def _factorization(matrices: Tensor, *others: Any) -> int:
    if matrices.dim() < 2:
        return 0
    panel_bytes = 256 * max(matrices.shape[-2:]) * matrices.element_size()
    return _SOLVER_BYTES + 5 * sum(each.nbytes for each in tensors_in((matrices, others))) + panel_bytes


def _eigenvalues(matrices: Tensor, *_: Any) -> int:
    """The batched solver takes over 256 KiB for each matrix, however small it is."""
    numbers_for_each = 70_000 + 1024 * matrices.shape[-1]
    return _factorization(matrices) + math.prod(matrices.shape[:-2]) * numbers_for_each * matrices.element_size()


def _sparse_product(*args: Any) -> int:
    """Two copies of each operand and of the result."""
    operands = tensors_in(args)
    sparse = [each for each in operands if each.layout != torch.strided]
    entry_bytes = sum(each._nnz() * (2 * _INDEX_BYTES + each.element_size()) for each in sparse)
    dense = [each for each in operands if each.layout == torch.strided]
    left, right = operands[-2:]
    result_bytes = math.prod(left.shape[:-1]) * (right.shape[-1] if right.dim() > 1 else 1) * right.element_size()
    return 2 * (entry_bytes + sum(each.nbytes for each in dense) + result_bytes)


def _sorting(numbers: Tensor, *_: Any) -> int:
    return numbers.numel() * (3 * _INDEX_BYTES + 2 * numbers.element_size())


def _selection(numbers: Tensor, mask: Tensor) -> int:
    shape = torch.broadcast_shapes(numbers.shape, mask.shape)
    return shape.numel() * len(shape) * _INDEX_BYTES


_FACTORIZATIONS = (
    "_linalg_svd", "linalg_qr", "linalg_lstsq", "linalg_eig", "_linalg_eigvals", "linalg_inv_ex", "linalg_pinv",
    "_linalg_solve_ex", "linalg_cholesky_ex", "linalg_lu", "linalg_lu_factor_ex", "linalg_ldl_factor_ex",
    "linalg_householder_product", "_linalg_det", "_linalg_slogdet", "cholesky", "cholesky_inverse", "cholesky_solve",
    "geqrf", "ormqr",
)  # fmt: skip
_ESTIMATES: dict[str, Callable[..., int]] = {
    **dict.fromkeys(_FACTORIZATIONS, _factorization),
    **dict.fromkeys(("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"), _sorting),
    **dict.fromkeys(("sparse_mm", "_sparse_addmm", "sparse_sampled_addmm"), _sparse_product),
    "_linalg_eigh": _eigenvalues,
    "masked_select": _selection,
    "repeat_interleave": lambda counts, *_: counts.nbytes,
}


class Workspaces:
    """Keeps the largest estimate. A workspace is freed as its operator ends."""

    def __init__(self) -> None:
        self.most_bytes, self.operator = 0, ""

    def watch(self, values: HostValues) -> None:
        for name in _ESTIMATES:
            values.before[f"aten::{name}"].append(functools.partial(self._observe, name))

    def _observe(self, name: str, _operator: Any, args: Any, _kwargs: Any) -> None:
        self._note(name.removeprefix("_").removesuffix("2"), _ESTIMATES[name](*args))

    def observe_recurrent(self, args: Any, outputs: tuple[Tensor, ...]) -> None:
        """cuDNN copies the weights and the inputs, and takes several states for each step and direction."""
        sequence, last_state, widest_state = outputs[0], outputs[1], outputs[-1]
        weight_bytes = sum(each.nbytes for each in tensors_in([each for each in args if isinstance(each, list)]))
        directions = sequence.shape[-1] // last_state.shape[-1]
        states_bytes = math.prod(sequence.shape[:-1]) * widest_state.shape[-1] * sequence.element_size()
        copies = 16 * directions + len(last_state)
        self._note("a recurrent layer", _RECURRENT_BYTES + weight_bytes + 3 * args[0].nbytes + copies * states_bytes)

    def _note(self, operator: str, size_bytes: int) -> None:
        if size_bytes > self.most_bytes:
            self.most_bytes, self.operator = size_bytes, operator
