"""Counts what NCCL would take outside the allocator, and leaves the allocator that much less."""

from __future__ import annotations

from dataclasses import replace

import torch

from ...allocators import Allocator
from ...devices import nccl
from ...devices.virtual import VirtualGPU
from ..hooks import Hooks
from ..values.collectives import Collective
from ..values.operators import tensors_in


class NcclBuffers:
    """NCCL connects to a peer when a collective first needs to, so a group that is never used costs nothing."""

    def __init__(self, hooks: Hooks, gpu: VirtualGPU) -> None:
        self._hooks, self._gpu, self._device = hooks, gpu, hooks.measurement.device
        self._connections: dict[tuple[str, str], int] = {}  # (group, use) -> bytes
        self._bytes = 0
        self._kept_bytes = 0  # that a pool which already held tensors could not give up

    def expect_a_communicator(self, size: int, backend: str) -> None:
        """Pools take all their room at the first tensor, which comes before the first collective."""
        self._grow_to(nccl.first_group_bytes(self._device, size, backend))

    def count(self, call: Collective) -> None:
        size, tensors = call.group.size(), tensors_in(call.inputs) or tensors_in(call.outputs)
        if size == 1 or not any(tensor.is_cuda for tensor in tensors):
            return
        if (backend := torch.distributed.get_backend(call.group)) == "gloo":
            return
        if call.kind in ("send", "recv"):
            peer = call.arguments.get("dst", call.arguments.get("src"))
            use, size_bytes = f"peer {peer}", nccl.peer_bytes(self._device)
        elif call.kind == "all_to_all":
            use, size_bytes = "every peer", max(nccl.ranks_in_machine(size) - 1, 1) * nccl.peer_bytes(self._device)
        else:
            use, size_bytes = "collectives", nccl.group_bytes(self._device, size, backend)
        self._connections[call.group.group_name, use] = size_bytes
        self._grow_to(nccl.kernel_bytes(self._device) + sum(self._connections.values()))

    def _grow_to(self, size_bytes: int) -> None:
        if size_bytes <= self._bytes:
            return
        if not self._bytes:
            self._hooks.at_end.append(self._report)
        self._bytes = size_bytes
        torch.cuda._lazy_call(self._take_from_the_cards)

    def _take_from_the_cards(self) -> None:
        """A rank may have yet to choose its own."""
        if not (allocator := self._hooks.measurement.allocator):
            return
        self._gpu.configure(replace(self._device, context_bytes=self._device.context_bytes + self._bytes))
        with self._gpu.making_no_context():
            for card in range(self._gpu.cards):
                self._take_from(allocator.on_card(card))

    def _take_from(self, allocator: Allocator) -> None:
        allocator.nccl_bytes, before = self._bytes, allocator.room
        room = allocator.room_for(self._hooks.settings.budget_bytes, self._device.total_bytes)
        allocator.room = replace(before, card_bytes=room.card_bytes)
        if room.cap_bytes < before.cap_bytes:
            half_a_byte_over = (room.cap_bytes + 0.5) / self._device.total_bytes  # since a fraction is rounded down
            if not (allocator.can_give_up_room() and allocator.follow_fraction(half_a_byte_over)):
                self._kept_bytes, allocator.room = before.cap_bytes - room.cap_bytes, before

    def _report(self) -> None:
        self._hooks.measurement.capture.nccl_bytes = self._bytes
        self._hooks.found("nccl", size_bytes=self._bytes, kept_bytes=self._kept_bytes)
