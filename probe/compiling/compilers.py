"""Sets Dynamo, Inductor and Triton up for the virtual GPU."""

from __future__ import annotations

from collections.abc import Callable

from ...devices.virtual import VirtualGPU
from .caches import use_our_caches
from .dynamo import hide_our_frames
from .graphs import follow_graphs
from .inductor import adapt_inductor
from .kernels import kernels
from .triton_jit import adapt_triton


def adapt_compilers(gpu: VirtualGPU, *, shapes_only: bool, note: Callable[[str], None] | None = None) -> None:
    """The patches last for the rest of the process. A later call only changes the arguments."""
    first_time = kernels.gpu is None
    kernels.gpu, kernels.shapes_only, kernels.note = gpu, shapes_only, note or kernels.note
    if first_time:
        use_our_caches(gpu.device)
        hide_our_frames()
        adapt_triton()
        adapt_inductor()
        follow_graphs()
