"""A Triton kernel's launch on the virtual GPU: it is counted and timed, and what it would write becomes unknown."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from ctypes import c_double, c_void_p
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import Tensor

from ...devices.virtual import VirtualGPU
from ..capture import Refusal
from ..timing import own_kernels
from ..timing.attention import flex_attention_s
from ..timing.work import Work, packed, spans_of
from ..values import value_store
from .written import written_names


def _raise_refusal(code: str) -> NoReturn:
    raise Refusal(code)


def _tensors_of(argument: Any) -> list[Tensor]:
    if isinstance(argument, tuple):
        return [tensor for item in argument for tensor in _tensors_of(item)]
    tensor = getattr(argument, "base", argument)  # of a tensor descriptor, or of triton.reinterpret
    return [tensor] if isinstance(tensor, Tensor) else []


@dataclass
class Kernels:
    gpu: VirtualGPU | None = None
    shapes_only: bool = True
    found: Callable[[str], None] = lambda _: None  # this and the next take a finding's code
    refuse: Callable[[str], NoReturn] = _raise_refusal
    typical_length: int | None = None  # of the sequence while our runtime decodes it

    def require_shapes_only(self, refusal: str) -> None:
        if not self.shapes_only:
            self.refuse(refusal)

    def launch(self, function: Any, arguments: Mapping[str, Any], stream: int | None, host_share: float = 1) -> None:
        """`function` is what `triton.jit` made, and `arguments` has its parameters' values by name.
        `host_share` is what the launch costs the host, over what an eager operator does."""
        assert self.gpu
        self.require_shapes_only("kernels_compute_nothing")
        written, spans = written_names(function.src), []
        for name, argument in arguments.items():
            for tensor in _tensors_of(argument):
                # Inductor names so the buffers that a kernel both reads and writes.
                spans += spans_of([tensor] * (2 if name.startswith("in_out_ptr") else 1))
                if name in written:
                    value_store.note_kernel_write(tensor)
        own_name = function.__name__ if getattr(function, "__module__", "").startswith("alloclab.runtime.") else ""
        work = own_kernels.work_of(self.gpu.device, own_name, arguments, self.typical_length)
        spans, arithmetic_s, _ = work or Work(spans, flex_attention_s(self.gpu.device, arguments))
        costs = c_double(host_share), own_name == own_kernels.PRODUCT, c_double(arithmetic_s)
        self.gpu.library.vgpu_launch(c_void_p(stream), *costs, *packed(spans))


kernels = Kernels()  # one to a process, as the patches that use it are
