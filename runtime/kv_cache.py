"""Where each token's keys and values live.

    0 ............ resident_tokens ............ host_end ............ length
      on the card                pinned host memory     decode buffer

Tensors are [tokens, 2, kv_heads, head_size] for a layer, so any run of tokens is one contiguous copy.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .attention import Attention
from .model import Model
from .pinned import host_tensor
from .ring import Copier, Prefetch, Ring, Slot
from .settings import Settings
from .sizing import OUTBOX_SLOTS


class KVCache:
    def __init__(self, model: Model, settings: Settings, max_tokens: int) -> None:
        shapes = model.architecture

        def on_device(*leading: int) -> Tensor:
            if model.device.type != "cpu":
                return torch.empty(*leading, *shapes.kv_shape, dtype=model.dtype, device=model.device)
            # The same shape, but each head's tokens lie together: the CPU's kernel reads that up to twice as fast.
            by_head = *leading[:-1], 2, shapes.kv_heads, leading[-1], shapes.head_size
            return torch.empty(by_head, dtype=model.dtype).movedim(-2, -4)

        self._windows = shapes.windows
        self.resident_tokens = settings.resident_tokens(max_tokens)
        away = max_tokens - self.resident_tokens
        self._resident = on_device(shapes.layers, self.resident_tokens).unbind()
        self._host = host_tensor(self, (shapes.layers, away, *shapes.kv_shape), model.dtype, model.device)
        self.host_bytes = self._host.nbytes

        copier = Copier(model.device, model.traffic)
        slots = settings.num_kv_buffers if away else 0
        outbox_slots = OUTBOX_SLOTS if away and settings.schedule == "streaming" else 0
        self._slot_tokens = max(settings.ring_tokens(max_tokens), 1)
        self._ring = Ring((on_device(self._slot_tokens) for _ in range(slots)), copier)
        self._outbox = Ring((on_device(min(settings.chunk, max_tokens)) for _ in range(outbox_slots)), copier)
        self._block_size = min(settings.block_size, max_tokens)
        self._decode = [Slot(buffer, copier) for buffer in on_device(shapes.layers if away else 0, self._block_size)]
        self.clear()

    def clear(self) -> None:
        self.length, self._host_end = 0, self.resident_tokens

    @contextmanager
    def whole_layer(self, layer: int, tokens: int) -> Iterator[Tensor]:
        """Room for a prompt's KV in one layer, stored on leaving. Call `finish_prompt` after the last layer."""
        if tokens <= self.resident_tokens:
            yield self._resident[layer][:tokens]
            return
        slot = self._ring.next_slot()
        with slot.computing() as buffer:
            yield buffer[:tokens]
            self._resident[layer].copy_(buffer[: self.resident_tokens])
        slot.store(self._on_host(layer, self.resident_tokens, tokens), self.resident_tokens)

    def finish_prompt(self, tokens: int) -> None:
        self.length, self._host_end = tokens, max(tokens, self.resident_tokens)

    @contextmanager
    def step(self, tokens: int) -> Iterator[None]:
        """Append tokens: inside, call `attend` once for each layer, in order."""
        spans = ((layer, span) for layer in range(len(self._windows)) for span in self._host_spans(layer))
        self._prefetch = Prefetch(self._ring, (self._on_host(layer, *span) for layer, span in spans))
        try:
            yield
        finally:
            del self._prefetch
        self.length += tokens
        if tokens > 1 or self.length - self._host_end == self._block_size:
            self._host_end = max(self.length, self.resident_tokens)

    def attend(self, layer: int, q: Tensor, kv: Tensor) -> Tensor:
        """Store the step's KV, and attend over all that the layer has."""
        start, stop, resident = self.length, self.length + len(q), self._resident[layer]
        attention = Attention(q, start, self._windows[layer])
        if stop <= self.resident_tokens:
            resident[start:stop] = kv
            attention.add(resident[:stop], 0)
            return attention.result()
        if len(q) == 1:
            self._through_decode_buffer(layer, kv, attention)
        else:
            self._through_outbox(layer, kv)
            attention.add(kv, start)
        attention.add(resident[:start], 0)
        for first, _ in self._host_spans(layer):
            with self._prefetch.take() as past:
                attention.add(past, first)
        return attention.result()

    def _through_decode_buffer(self, layer: int, kv: Tensor, attention: Attention) -> None:
        slot, held = self._decode[layer], self.length - self._host_end + 1
        with slot.computing() as buffer:
            buffer[held - 1 : held] = kv
            attention.add(buffer[:held], self._host_end)
        if held == self._block_size:
            slot.store(self._on_host(layer, self._host_end, self._host_end + held))

    def _through_outbox(self, layer: int, kv: Tensor) -> None:
        staying = max(self.resident_tokens - self.length, 0)
        if staying:
            self._resident[layer][self.length :] = kv[:staying]
        slot = self._outbox.next_slot()
        with slot.computing() as buffer:
            buffer[: len(kv) - staying] = kv[staying:]
        slot.store(self._on_host(layer, self.length + staying, self.length + len(kv)))

    def _host_spans(self, layer: int) -> list[tuple[int, int]]:
        """The host's tokens that this step can see, a slot at a time."""
        window = self._windows[layer]
        first = max(self.resident_tokens, self.length - window + 1 if window else 0)
        starts = range(first, self._host_end, self._slot_tokens)
        return [(start, min(start + self._slot_tokens, self._host_end)) for start in starts]

    def _on_host(self, layer: int, start: int, stop: int) -> Tensor:
        return self._host[layer, start - self.resident_tokens : stop - self.resident_tokens]
