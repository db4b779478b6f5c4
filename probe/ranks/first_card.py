"""A rank that uses CUDA before it picks its card leaves a context on card 0, and so do the others of its machine."""

from __future__ import annotations

from ...devices.patching import Original, wrap
from ...devices.virtual import VirtualGPU
from ..hooks import Hooks


def watch_first_card(hooks: Hooks, gpu: VirtualGPU) -> None:
    chosen: list[int] = []
    used_before_choosing = False

    @wrap("torch._C:_cuda_setDevice")
    def note_then_set(set_device: Original, index: int) -> None:
        nonlocal used_before_choosing
        used_before_choosing |= not chosen and gpu.has_used_first_card()
        if index not in chosen:
            chosen.append(index)
        set_device(index)

    def count_contexts() -> None:
        if not (allocator := hooks.measurement.allocator) or hooks.figures.get("world_size", 1) == 1:
            return
        if allocator.card():
            has_strayed = gpu.has_used_first_card() or 0 in chosen  # choosing a card makes a context there too
        else:  # this rank's own card, so it shows what the others do only by the order of its calls
            has_strayed = used_before_choosing and not hooks.settings.every_rank
        if has_strayed and gpu.cards > 1:
            hooks.figures["other_contexts_bytes"] = (gpu.cards - 1) * hooks.settings.device.context_bytes

    hooks.at_end.append(count_contexts)
