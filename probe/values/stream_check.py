"""Finds work on the virtual GPU that touches the same bytes from two streams with no wait between.

Ordering is tracked by byte range, over device and pinned host memory, across reuse of an address.
While the check is on, an event stays pending until something waits for it.
"""

from __future__ import annotations

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ...devices.virtual import VirtualGPU
from .operators import OperatorMode, tensors_in, written_by


class StreamRace(AssertionError):
    pass


def _byte_runs(tensor: Tensor) -> tuple[np.ndarray, int]:
    """The start of each contiguous run of the tensor's bytes, and the length that they share."""
    starts, length = np.array([tensor.data_ptr()], np.uint64), tensor.element_size()
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        step = stride * tensor.element_size()
        if step <= length:
            length += step * (size - 1)
        else:
            starts = np.add.outer(np.arange(size, dtype=np.uint64) * np.uint64(step), starts).ravel()
    return starts, length


class StreamCheck(OperatorMode):
    """`with StreamCheck(gpu): ...` raises StreamRace on leaving. Not for use together with `RealNumbers`."""

    def __init__(self, gpu: VirtualGPU) -> None:
        super().__init__()
        self._library = gpu.library

    def __enter__(self) -> Self:
        self._library.vgpu_check_streams(True)
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._library.vgpu_check_streams(False)
        if exception[0] is None and (races := self._library.vgpu_races()):
            raise StreamRace(races.decode())

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs = tensors_in((args, kwargs))
        on_device = any(tensor.is_cuda for tensor in inputs) or getattr(kwargs.get("device"), "type", "") == "cuda"
        self._library.vgpu_begin_operation(
            torch.cuda.current_stream().cuda_stream, not on_device, str(operator).encode()
        )
        outputs = operator(*args, **kwargs)
        for writes, tensors in ((False, inputs), (True, written_by(operator, args, kwargs) or tensors_in(outputs))):
            for tensor in filter(Tensor.numel, tensors):
                starts, length = _byte_runs(tensor)
                self._library.vgpu_touch(starts.ctypes.data, len(starts), length, writes)
        return outputs
