"""An allocator in your own program, without Hydra or MLflow."""

from __future__ import annotations

from typing import Any

from ..devices import discover
from ..devices.presets import preset, virtual_card
from ..devices.units import format_bytes, parse_bytes
from ..devices.virtual import VirtualGPU
from .cupy_bridge import check_cupy, share_with_cupy
from .interface import Allocator, load_backend


def install(
    allocator: str | Allocator,
    *,
    utilization: float = 0.9,
    budget: str | int | None = None,
    device: str = "cuda",
    cupy: bool = False,
    **options: Any,
) -> Allocator:
    """Call it before the first CUDA call. The result's `stats()` has the statistics.

    `allocator` is a name with its `options`, or an instance. `budget` replaces `utilization`. `device` may name a
    virtual card, which computes nothing and must be installed before torch is imported.
    """
    if isinstance(allocator, str):
        allocator = load_backend(preset("allocator", allocator)["backend"])(**options)
    elif options:
        raise TypeError(f"options go to the allocator's own constructor: {', '.join(options)}")
    card = discover.require_real_gpu() if device == "cuda" else virtual_card(device)
    budget_bytes = int(utilization * card.total_bytes) if budget is None else parse_bytes(str(budget))
    if not card.context_bytes < budget_bytes <= card.total_bytes:
        raise ValueError(
            f"the budget is {format_bytes(budget_bytes)}, and must be above the context's "
            f"{format_bytes(card.context_bytes)} and at most the card's {format_bytes(card.total_bytes)}"
        )
    allocator.check(card)
    if cupy:
        check_cupy(allocator, card)
    if card.kind == "virtual":
        VirtualGPU(card)
    allocator.start(card, budget_bytes)
    if cupy:
        share_with_cupy(allocator)
    return allocator
