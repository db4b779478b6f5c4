"""What a trial needs to know about its device, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from .units import GIB, MIB

DeviceKind = Literal["cuda", "virtual", "cpu"]

GROWTH_BYTES = 256 * MIB  # a context grows after CUDA has started, as kernels and library handles load

MOST_VIRTUAL_BYTES = 2048 * GIB
PAGE_BYTES = 2 * MIB  # the driver hands out memory in these units
OLDEST_VIRTUAL, NEWEST_VIRTUAL = (7, 5), (12, 0)  # compute capabilities


class DeviceError(RuntimeError):
    """The device cannot be used here. The message says what to do."""


@dataclass(frozen=True)
class Room:
    """What is left for the allocator once the context is paid for."""

    card_bytes: int  # on the whole card
    cap_bytes: int  # within the budget


@dataclass(frozen=True)
class Device:
    kind: DeviceKind
    name: str
    total_bytes: int = 0
    context_bytes: int = 0  # held outside the allocator; a real card is given its preset's
    # What PyTorch reads when it picks kernels and workspaces.
    capability: tuple[int, int] = (0, 0)
    sms: int = 0
    threads_per_sm: int = 0
    shared_bytes_per_sm: int = 0
    l2_bytes: int = 0
    # Published rates of a virtual card, for estimates of time; 0 where there are none.
    half_tflops: float = 0
    float_tflops: float = 0
    memory_gb_s: float = 0
    link_gb_s: float = 0
    # The share of each rate that kernels sustain. Attention's are shares of `half_tflops`.
    half_share: float = 1
    float_share: float = 1
    memory_share: float = 1
    link_share: float = 1
    attention_share: float = 1
    cudnn_attention_share: float = 1
    # Of the machine around it. The defaults are for PCIe 4, and for 100 Gb/s that eight cards share.
    peer_gb_s: float = 7
    peer_access: bool = True  # whether cards reach each other without the host's memory
    network_gb_s: float = 1.5
    operator_us: float = 20
    price: float | None = None  # of one card for an hour
    count: int | None = None  # of the virtual cards that a job sees, unless its command or its launcher says
    others_bytes: int = (
        0  # what other processes hold: on a real card when the command began, on a virtual one its ranks
    )
    # Of a real card only.
    utilization: float | None = None  # the trial's budget as a share, unless it was given in bytes

    @property
    def torch_name(self) -> str:
        return "cpu" if self.kind == "cpu" else "cuda"

    @property
    def label(self) -> str:
        return {"cuda": f"{self.name} (real GPU)", "virtual": f"{self.name} (virtual GPU)", "cpu": "CPU"}[self.kind]

    @property
    def available_bytes(self) -> int:
        """The most that one process could hold, its context included."""
        return self.total_bytes - self.others_bytes

    @property
    def lacks_bfloat16(self) -> bool:
        """Whether the card has no fast kernels for it. A card whose kind is not yet known is taken to have them."""
        return (0, 0) < self.capability < (8, 0)

    def room(self, budget_bytes: int, free_bytes: int, *, is_pool: bool = False) -> Room:
        """Split the budget, given the free memory that CUDA reports just after it starts. A pool takes all of its
        room at once, so it always leaves some for the context to grow into."""
        card, growth = self.available_bytes - self.context_bytes, GROWTH_BYTES if is_pool else 0
        if free_bytes < card:  # more is in use than was allowed for, and a real context has yet to grow
            card, growth = free_bytes, GROWTH_BYTES if self.kind == "cuda" else growth
        card = whole_pages(card - growth)
        return Room(card, min(card, whole_pages(budget_bytes - self.context_bytes)))

    def unlimited(self) -> Device:
        """A virtual card on which PyTorch picks the same kernels, and which no job fills."""
        like = self if self.kind == "virtual" or self.capability >= OLDEST_VIRTUAL else _GENERIC
        return replace(like.as_virtual(), total_bytes=MOST_VIRTUAL_BYTES, context_bytes=0, half_tflops=0)

    def as_virtual(self) -> Device:
        """This card as a virtual one, with no other process on it."""
        return replace(self, kind="virtual", others_bytes=0, utilization=None)


_GENERIC = Device("virtual", "generic", 0, 0, (8, 6), 82, 1536, 100 << 10, 6 * MIB)


def whole_pages(count: int) -> int:
    """Rounded down."""
    return max(count, 0) // PAGE_BYTES * PAGE_BYTES
