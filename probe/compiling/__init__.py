"""torch.compile, Triton and CUDA graphs in a trial. Each part waits until the job imports what it adapts."""

from __future__ import annotations

import functools
from typing import Any

from ...devices.torch_names import COMPILING, current, patch
from ..hooks import Hooks
from ..measurement import Measurement
from ..torch_import import on_import
from .compilers import adapt_compilers
from .dynamo import hide_our_frames, make_guards_under_our_modes
from .kernels import kernels

_ENTRIES = ("torch._dynamo.convert_frame:_compile", "triton.runtime.jit:JITFunction.run")


def install(hooks: Hooks) -> None:
    hide_our_frames()
    make_guards_under_our_modes()
    kernels.refuse = hooks.refuse
    for entry in _ENTRIES if hooks.measurement.gpu else ():
        on_import(entry.partition(":")[0], functools.partial(_check_torch_at, entry, hooks))


def _check_torch_at(entry: str, hooks: Hooks) -> None:
    run = current(entry)

    @functools.wraps(run)
    def check_then_run(*args: Any, **kwargs: Any) -> Any:
        hooks.uses(COMPILING)
        return run(*args, **kwargs)

    patch(entry, check_then_run)


def prepare_for_compile(measurement: Measurement) -> None:
    """For a workload of our own that compiles on the virtual GPU."""
    assert measurement.gpu
    adapt_compilers(measurement.gpu, measurement.settings, measurement.capture.found)
