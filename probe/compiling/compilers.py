"""Sets Dynamo, Inductor and Triton up for the virtual GPU."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from ...devices.virtual import VirtualGPU
from ..integrations.triton import adapt_triton
from ..settings import Settings
from .caches import use_our_caches
from .dynamo import hide_our_frames
from .graphs import follow_graphs
from .inductor import adapt_inductor
from .kernels import kernels


def adapt_compilers(gpu: VirtualGPU, settings: Settings, found: Callable[[str], None]) -> None:
    """The patches last for the rest of the process. A later call only changes the arguments."""
    first_time = kernels.gpu is None
    kernels.gpu, kernels.shapes_only, kernels.found = gpu, not settings.real_numbers, found
    if first_time:
        triton_folder = use_our_caches(gpu.device, Path(settings.cache_folder))
        hide_our_frames()
        adapt_triton(triton_folder)
        adapt_inductor()
        follow_graphs()
