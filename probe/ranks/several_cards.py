"""One process on several virtual cards."""

from __future__ import annotations

from typing import Any

import torch

from ...devices.patching import Arguments, Original, wrap
from ...devices.virtual import VirtualGPU
from ..hooks import Hooks
from .nccl_buffers import NcclBuffers


def follow_several_cards(hooks: Hooks, gpu: VirtualGPU, buffers: NcclBuffers) -> None:
    @wrap("torch.nn:DataParallel.__init__", by_name=["device_ids"])
    def note_if_alone(construct: Original, arguments: Arguments) -> None:
        if arguments["device_ids"] is None and torch.cuda.device_count() == 1:
            hooks.found("data_parallel_alone")
        if missing := [card for card in arguments["device_ids"] or () if isinstance(card, int) and card >= gpu.cards]:
            hooks.refuse("missing_card", card=max(missing), count=max(missing) + 1)
        construct()

    @wrap("torch._C:_broadcast_coalesced")
    def connect_then_broadcast(broadcast: Original, tensors: Any, cards: list[int], *args: Any) -> Any:
        buffers.expect_a_communicator(len(cards), "in one process")
        return broadcast(tensors, cards, *args)

    def refuse_a_missing_card() -> None:
        if card := gpu.missing_card:
            hooks.refuse("missing_card", card=card, count=card + 1)

    hooks.at_end.append(refuse_a_missing_card)
