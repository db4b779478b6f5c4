"""torch.compile, Triton and CUDA graphs in a trial. Each part waits until the job imports what it adapts."""

from __future__ import annotations

from typing import Any

from ...devices.patching import Original, wrap
from ...devices.torch_names import COMPILING
from ..hooks import Hooks
from ..measurement import Measurement
from .compilers import adapt_compilers
from .dynamo import hide_our_frames, make_guards_under_our_modes
from .kernels import kernels


def install(hooks: Hooks) -> None:
    hide_our_frames()
    make_guards_under_our_modes()
    kernels.refuse = hooks.refuse
    if hooks.measurement.gpu:

        @wrap("torch._dynamo.convert_frame:_compile", lazily=True)
        def check_then_compile(compile_frame: Original, *args: Any, **kwargs: Any) -> Any:
            hooks.uses(COMPILING)
            return compile_frame(*args, **kwargs)


def prepare_for_compile(measurement: Measurement, typical_length: int | None = None) -> None:
    """For a workload of our own that compiles on the virtual GPU. `Kernels` explains the length."""
    assert measurement.gpu
    kernels.typical_length = typical_length
    adapt_compilers(measurement.gpu, measurement.settings, measurement.capture.found)
