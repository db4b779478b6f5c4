"""How much memory KV takes, and where. The cache allocates by this, and sizing counts by it."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from .config_fields import UnsupportedModel
from .rounding.formats import aligned, kv_roundings
from .settings import Settings

_OUTBOX_SLOTS = 2
# Where prefill borrows, every byte of a buffer could have held KV.
_SMALL_SLOT_TOKENS, _SMALL_DECODE_TOKENS = 4096, 64


class Buffers(NamedTuple):
    slots: int
    slot_bytes: int

    @property
    def nbytes(self) -> int:
        return self.slots * self.slot_bytes


@dataclass(frozen=True)
class KVShape:
    """Of layers that each store [2, kv_heads, head_size] for a token: its keys, then its values."""

    heads: int  # of queries
    kv_heads: int
    head_size: int
    windows: tuple[int | None, ...]  # for each layer, how many keys a query sees, its own included; None is all
    is_plain: bool = True  # attention takes what is stored as it is, and its softmax has no cap and no sink

    def require_format(self, kv_format: str) -> None:
        if kv_format != "exact" and self.head_size % 8:
            raise UnsupportedModel(f"kv_format needs a head_dim that is a multiple of 8, not {self.head_size}")


@dataclass(frozen=True)
class KVLayout:
    shape: KVShape
    settings: Settings
    max_tokens: int
    element_bytes: int
    hidden: int = 0  # the width of the hidden state, for a prefill by layer

    @property
    def is_exact(self) -> bool:
        return self.settings.kv_format == "exact"

    @property
    def exact_token_bytes(self) -> int:
        """KV of one token in one layer, before any rounding."""
        return 2 * self.shape.kv_heads * self.shape.head_size * self.element_bytes

    @cached_property
    def token_bytes(self) -> int:
        """The same, as it is stored."""
        if self.is_exact:
            return self.exact_token_bytes
        kv_heads, size = self.shape.kv_heads, self.shape.head_size
        roundings = kv_roundings(self.settings.kv_format, size)
        return sum(sum(each.row_bytes(kv_heads * size, self.element_bytes)) for each in roundings)

    @cached_property
    def places(self) -> list[int]:
        """How many tokens each layer keeps: all, or its window."""
        return [min(window or self.max_tokens, self.max_tokens) for window in self.shape.windows]

    @cached_property
    def resident_places(self) -> list[int]:
        """How many of those are on the card."""
        return [min(count, self.settings.resident_tokens(self.max_tokens)) for count in self.places]

    @cached_property
    def first_host_places(self) -> list[int]:
        """Where the host's part of each layer begins. A layer whose memory prefill borrows waits there whole."""
        starts = itertools.accumulate((count * self.token_bytes for count in self.resident_places), initial=0)
        borrowed = self.borrowed_bytes
        return [0 if start < borrowed else count for start, count in zip(starts, self.resident_places, strict=False)]

    @property
    def offloads(self) -> bool:
        return self.places != self.resident_places

    @property
    def resident_bytes(self) -> int:
        return sum(self.resident_places) * self.token_bytes

    @property
    def host_bytes(self) -> int:
        return (sum(self.places) - sum(self.first_host_places)) * self.token_bytes

    @property
    def hidden_bytes(self) -> int:
        """The hidden state of a whole prompt."""
        return aligned(self.max_tokens * self.hidden * self.element_bytes)

    @property
    def borrowed_bytes(self) -> int:
        """What prefill takes from the start of resident KV's memory: the hidden state, then the prompt ring."""
        return self.hidden_bytes + self.prompt_ring.nbytes if self.settings.borrow_kv else 0

    @property
    def prompt_ring(self) -> Buffers:
        """Each slot holds one layer's exact KV for a whole prompt, where that cannot be written in its place."""
        settings, slots = self.settings, 1
        if not settings.works_by_layer:
            slots = 0
        elif self.is_exact and (self.offloads or settings.borrow_kv):  # copies to the host start from these slots
            slots = settings.num_kv_buffers
        elif self.is_exact and min(self.places) == self.max_tokens:
            slots = 0
        return Buffers(slots, self.max_tokens * self.exact_token_bytes)

    @property
    def has_one_ring(self) -> bool:
        """Whether the prompt ring is the ring too."""
        return self.settings.works_by_layer and self.is_exact and not self.settings.borrow_kv

    @property
    def slot_tokens(self) -> int:
        if self.has_one_ring:
            return self.max_tokens
        away = max(self.places) - max(self.resident_places)
        return max(min(away, self._most_slot_tokens), 1)

    @property
    def widened_tokens(self) -> int:
        """Of rounded KV, at a time, for a chunk to attend over."""
        return min(self._most_slot_tokens, self.max_tokens)

    @property
    def _most_slot_tokens(self) -> int:
        tokens = self.settings.slot_tokens
        return min(tokens, _SMALL_SLOT_TOKENS) if self.settings.works_by_layer else tokens

    @property
    def ring(self) -> Buffers:
        """Brings past KV back from the host."""
        slots = self.settings.num_kv_buffers if self.offloads and not self.has_one_ring else 0
        return Buffers(slots, self.slot_tokens * self.token_bytes)

    @property
    def outbox(self) -> Buffers:
        """Takes a chunk's KV to the host."""
        is_used = self.offloads or (self.settings.borrow_kv and not self.is_exact)
        tokens = min(self.settings.step_tokens, self.max_tokens)
        return Buffers(_OUTBOX_SLOTS if is_used else 0, tokens * self.token_bytes)

    @property
    def decode_tokens(self) -> int:
        tokens = min(self.settings.block_size, self.max_tokens)
        return min(tokens, _SMALL_DECODE_TOKENS) if self.settings.borrow_kv else tokens

    @property
    def decode_buffers(self) -> Buffers:
        """One for each layer that has places on the host. It collects new tokens, to send them together."""
        layers = sum(count > resident for count, resident in zip(self.places, self.resident_places, strict=True))
        return Buffers(layers, self.decode_tokens * self.token_bytes)

    @property
    def device_bytes(self) -> int:
        """All that the cache allocates on the card."""
        buffers = self.ring.nbytes + self.outbox.nbytes + self.decode_buffers.nbytes
        if self.settings.borrow_kv:
            return max(self.resident_bytes, self.borrowed_bytes) + buffers
        return self.resident_bytes + self.prompt_ring.nbytes + buffers
