"""What a rank puts on another's card, such as a context on card 0. The others of its machine are taken to do so too."""

from __future__ import annotations

import os

from ...devices.patching import Original, wrap
from ...devices.virtual import VirtualGPU
from ..hooks import Hooks


def _place_in_machine(hooks: Hooks) -> tuple[int, int]:
    """This rank's number there, and how many there are. Ranks that form no group know it only from their launcher."""
    if ranks := hooks.figures.get("machine_ranks"):
        return hooks.figures["rank"] % ranks, ranks
    own, ranks = (os.environ.get(name, "") for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    return (int(own), int(ranks)) if own.isdigit() and ranks.isdigit() else (0, 1)


def watch_other_cards(hooks: Hooks, gpu: VirtualGPU) -> None:
    used_before_choosing: bool | None = None
    context_bytes = hooks.settings.device.context_bytes

    @wrap("torch._C:_cuda_setDevice", "torch._C:_accelerator_setDeviceIndex")
    def note_then_set(set_device: Original, index: int) -> None:
        nonlocal used_before_choosing
        if used_before_choosing is None:
            used_before_choosing = gpu.has_context(0)
        set_device(index)

    def count_what_others_hold() -> None:
        allocator, (own, ranks) = hooks.measurement.allocator, _place_in_machine(hooks)
        if not allocator or not 1 < ranks <= gpu.cards:
            return
        # Where there are more cards than ranks, a rank may have several of its own.
        foreign = set(range(ranks) if ranks == gpu.cards else [0]) - {own}
        held = [allocator.on_card(card).stats().peak_reserved_bytes for card in foreign if gpu.has_context(card)]
        if own == 0 and used_before_choosing and not hooks.settings.every_rank:  # only the order of its calls shows it
            held.append(0)
        if held:
            hooks.figures["other_contexts_bytes"] = (ranks - 1) * (context_bytes + max(held))

    hooks.at_end.append(count_what_others_hold)
