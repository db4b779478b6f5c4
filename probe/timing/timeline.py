"""Estimated time on the virtual GPU. devices/native keeps the clocks, and this tells them each operator's work."""

from __future__ import annotations

import functools
import struct
import warnings
from collections.abc import Callable
from ctypes import c_char_p, c_double, c_int
from typing import Any, NamedTuple

import torch

from ...devices.virtual import VirtualGPU
from ..values.host_values import host_values
from .operator_work import rule_for
from .work import Rates, Work, packed

# Where no dispatch mode sees every operator, these are followed one by one. Their threads loop, so their launches
# show least of their work. Following all would double the run of our runtime.
_NORMS = ("_fused_rms_norm", "native_layer_norm", "_softmax", "_log_softmax")
_FOLLOWED = (
    *("_scaled_dot_product_flash_attention", "_scaled_dot_product_cudnn_attention", "_efficient_attention_forward"),
    *("_scaled_dot_product_flash_attention_backward", "_scaled_dot_product_cudnn_attention_backward"),
    *("_scaled_dot_product_efficient_attention_backward", "convolution", "convolution_backward", "_grouped_mm"),
    *("cat", "clone", "sum.dim_IntList", "mean.dim", "amax", "max.dim", "argmax", "cumsum", "topk"),
    *("linalg_vector_norm", "_fused_adam_", "_fused_adamw_"),
)
_BY_ITS_LAUNCHES = Work([])


class Reading(NamedTuple):
    """The time so far, and the parts of it in which the card did no work."""

    seconds: float
    host_wait_s: float
    communication_s: float


def reading_of(gpu: VirtualGPU) -> Reading:
    gpu.library.vgpu_read_timeline(values := (c_double * 3)())
    return Reading(*values)


class Timeline:
    """One to a process. Time starts at 0, with the card idle."""

    def __init__(self, gpu: VirtualGPU, *, small_norms: bool = False) -> None:
        """With `small_norms`, norms are timed by their launches, which gives nearly as much. Following each in Python
        would be a quarter of the run of a job that has many small steps."""
        self._gpu, self._library = gpu, gpu.library
        self._begin, self._end = gpu.library.vgpu_begin_operator, gpu.library.vgpu_end_operator
        self._end.argtypes = (c_double, c_double, c_char_p, c_int)
        self.restart()
        if values := host_values():
            values.launch = self.run
        else:
            self._overrides = torch.library.Library("aten", "IMPL")
            for name in _FOLLOWED if small_norms else _FOLLOWED + _NORMS:
                self._follow(name)

    def restart(self) -> None:
        """Goes back to time 0, at the rates of the card that the virtual GPU is now."""
        self._rates = rates = Rates.of(self._gpu.device)
        sustained = rates.half_flops, rates.float_flops, rates.memory_bytes, rates.link_bytes, rates.sm_cycles
        of_machine = rates.card.operator_us * 1e-6, rates.card.peer_gb_s * 1e9
        self._library.vgpu_start_timeline(struct.pack("7d", *sustained, *of_machine))

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any], kernel: Callable[..., Any] | None = None) -> Any:
        """Runs an operator, or its `kernel`, and times all its launches as one."""
        spans, arithmetic_s, more_s = _BY_ITS_LAUNCHES
        self._begin()
        try:
            result = (kernel or operator._op)(*args, **kwargs)
            spans, arithmetic_s, more_s = self._work_of(operator, result, args)
            return result
        finally:
            self._end(arithmetic_s, more_s, *packed(spans))

    def _work_of(self, operator: Any, result: Any, args: Any) -> Work:
        try:
            rule = operator.alloclab_work
        except AttributeError:  # it is kept on the operator, whose hash is too slow for a cache
            rule = operator.alloclab_work = rule_for(operator)
        try:
            return rule(self._rates, result, args)
        except RuntimeError:  # sparse and nested tensors have no address, or no sizes
            return _BY_ITS_LAUNCHES

    def _follow(self, name: str) -> None:
        packet, _, overload = name.partition(".")
        if not hasattr(torch.ops.aten, packet):
            return
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        kernel: Any = torch.library.get_kernel(operator, "CUDA")

        def timed(keys: Any, *args: Any, **kwargs: Any) -> Any:
            return self.run(operator, args, kwargs, functools.partial(kernel.call_boxed, keys))

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is being replaced
            self._overrides.impl(name, timed, "CUDA", with_keyset=True)

    def reading(self) -> Reading:
        return reading_of(self._gpu)

    def seconds(self) -> float:
        return self.reading().seconds
