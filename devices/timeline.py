"""Estimated time on the virtual GPU. native/timeline.cpp keeps the clocks; this tells it attention's work,
which cannot be read from a kernel launch."""

from __future__ import annotations

import ctypes
import warnings
from collections.abc import Callable
from ctypes import c_double, c_int, c_void_p
from typing import Any

import torch
from torch import Tensor

from .virtual import VirtualGPU

Work = tuple[Tensor, Tensor, bool]  # q and k as [batch, heads, tokens, size], and whether it is causal


class _Rates(ctypes.Structure):
    _fields_ = tuple((name, c_double) for name in ("half_flops", "float_flops", "memory_bytes", "link_bytes"))


def _flash(q: Tensor, k: Tensor, _v: Tensor, _dropout: float = 0, causal: bool = False, *_: Any) -> Work:
    return q, k, causal


def _efficient(q: Tensor, k: Tensor, *rest: Any) -> Work:
    return q.transpose(1, 2), k.transpose(1, 2), bool(rest[7])


class Timeline:
    """One to a process. Time starts at 0, with the card idle."""

    def __init__(self, gpu: VirtualGPU) -> None:
        self._library, card = gpu.library, gpu.device
        self._library.vgpu_seconds.restype = c_double
        self._library.vgpu_time_kernel.argtypes = (c_void_p, c_double, c_int, c_double)
        self._overrides = torch.library.Library("aten", "IMPL")
        self._count("_scaled_dot_product_flash_attention", _flash)
        self._count("_efficient_attention_forward", _efficient)
        rates = _Rates(card.half_tflops * 1e12, card.float_tflops * 1e12, card.memory_gb_s * 1e9, card.link_gb_s * 1e9)
        self._library.vgpu_start_timeline(ctypes.byref(rates))

    def _count(self, operator: str, work_of: Callable[..., Work]) -> None:
        kernel: Any = torch.library.get_kernel(f"aten::{operator}", "CUDA")

        def counted(keys: Any, *args: Any, **kwargs: Any) -> Any:
            q, k, causal = work_of(*args)
            (batch, heads, n, size), m = q.shape, k.shape[2]
            pairs = n * m - (min(n, m) * (min(n, m) - 1) // 2 if causal else 0)
            moved = 2 * (q.numel() + k.numel() // (k.shape[1] if k.stride(1) == 0 else 1)) * q.itemsize
            stream = torch._C._cuda_getCurrentRawStream(0)
            self._library.vgpu_time_kernel(stream, 4 * batch * heads * size * pairs, q.itemsize == 2, moved)
            return kernel.call_boxed(keys, *args, **kwargs)

        with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
            self._overrides.impl(operator, counted, "CUDA", with_keyset=True)

    def seconds(self) -> float:
        return self._library.vgpu_seconds()
