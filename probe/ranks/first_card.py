"""What a rank puts on card 0, such as a context from before it picked its own. The others of its machine do too."""

from __future__ import annotations

from ...devices.patching import Original, wrap
from ...devices.virtual import VirtualGPU
from ..hooks import Hooks


def watch_first_card(hooks: Hooks, gpu: VirtualGPU) -> None:
    used_before_choosing: bool | None = None
    context_bytes = hooks.settings.device.context_bytes

    @wrap("torch._C:_cuda_setDevice", "torch._C:_accelerator_setDeviceIndex")
    def note_then_set(set_device: Original, index: int) -> None:
        nonlocal used_before_choosing
        if used_before_choosing is None:
            used_before_choosing = gpu.has_context(0)
        set_device(index)

    def count_what_others_hold() -> None:
        allocator, ranks = hooks.measurement.allocator, hooks.figures.get("machine_ranks", 1)
        if not allocator or ranks == 1 or gpu.cards < ranks:
            return
        if (
            hooks.figures["rank"] % ranks == 0
        ):  # this rank's own card, so only the order of its calls tells of the others
            size_bytes = context_bytes if used_before_choosing and not hooks.settings.every_rank else 0
        else:
            size_bytes = context_bytes + allocator.on_card(0).stats().peak_reserved_bytes if gpu.has_context(0) else 0
        if size_bytes:
            hooks.figures["other_contexts_bytes"] = (ranks - 1) * size_bytes

    hooks.at_end.append(count_what_others_hold)
