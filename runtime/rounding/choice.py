"""Triton's kernels or their references. A card gets the kernels once they have given the references' results on it."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from ..values import computes_values
from . import reference
from .formats import Rounding
from .rounded import Kernels, Rounded

Sample = Callable[[Kernels], Tensor]  # the same small piece of work, whichever kernels do it

_TOLERANCE = 0.03  # of the largest number in a result: several times what bfloat16 loses
_SAMPLE_ROWS, _SAMPLE_COLUMNS = 304, 1024  # more than one tile, and than one split of keys


def checked_kernels(device: torch.device, sample: Sample) -> Kernels:
    try:
        from . import triton_kernels

        found = sample(triton_kernels)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton may be missing, or lack a C compiler or this card. Its errors share no class
        return _fall_back(f"cannot run here ({type(error).__name__}: {str(error).strip()[:200]})")
    expected = sample(reference)
    agree = ((found - expected).abs() <= _TOLERANCE * expected.abs().max()).all()
    if computes_values(device) and not agree:
        return _fall_back("do not give the results of plain PyTorch on this card")
    return triton_kernels


def _fall_back(why: str) -> Kernels:
    warnings.warn(f"Triton's kernels {why}, so the runtime decodes in plain PyTorch, which is slower", stacklevel=2)
    return reference


def weight_sample(rounding: Rounding, dtype: torch.dtype, device: torch.device) -> Sample:
    columns = max(_SAMPLE_COLUMNS, rounding.group or 0)

    def sample(kernels: Kernels) -> Tensor:
        numbers = random_numbers(_SAMPLE_ROWS, columns, dtype=dtype, device=device)
        groups = _SAMPLE_ROWS, columns // (rounding.group or columns)
        codes = numbers.new_empty(_SAMPLE_ROWS, columns * rounding.bits // 8, dtype=torch.uint8)
        zeros = codes.new_empty(groups) if rounding.zero is None else None
        weight = Rounded(rounding, kernels, codes, numbers.new_empty(groups), zeros)
        weight.assign(numbers)
        x = numbers[:1].flip(1) / columns**0.5  # so that both results are about as large
        return torch.cat((kernels.product(x, weight).flatten(), weight.widened().flatten()))

    return sample


def random_numbers(*shape: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The same each time, and the caller's own random numbers stay as they were."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(device, dtype)
