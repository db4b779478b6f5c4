"""The keys and values of a sequence, and their way between the card and the host. `KVLayout` has the sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .attention import Attention
from .holder import Holder
from .kv_formats import ExactKV, format_of
from .kv_layout import Buffers, KVLayout
from .layer_kv import LayerKV, Run
from .pinned import host_rows
from .ring import Copier, Prefetch, Ring, Slot
from .rounding.rounded import Kernels


class KVCache:
    def __init__(self, model: Holder, layout: KVLayout) -> None:
        self.layout, self.format, exact = layout, format_of(model, layout), ExactKV(model, layout)
        self._model, self._copier = model, Copier(model.device, model.traffic)

        def on_device(size_bytes: int) -> Tensor:
            return torch.empty(size_bytes, dtype=torch.uint8, device=model.device)

        def ring_of(buffers: Buffers, kv_format: ExactKV) -> Ring:
            return Ring((kv_format.view(on_device(buffers.slot_bytes)) for _ in range(buffers.slots)), self._copier)

        self._memory = on_device(max(layout.resident_bytes, layout.borrowed_bytes))
        if layout.settings.borrow_kv:
            slots = self._memory[layout.hidden_bytes : layout.borrowed_bytes].view(layout.prompt_ring)
            self._prompt_ring = Ring(map(exact.view, slots), self._copier)
        else:
            self._prompt_ring = ring_of(layout.prompt_ring, exact)
        self._ring = self._prompt_ring if layout.has_one_ring else ring_of(layout.ring, self.format)
        self._outbox = ring_of(layout.outbox, self.format)
        self._layers = self._place_layers(on_device(layout.decode_buffers.nbytes).view(layout.decode_buffers))
        self.host_bytes = layout.host_bytes
        self.length = 0
        self._stored = 0  # in a layer that has a decode buffer, the tokens from here on are in that

    def _place_layers(self, decode_buffers: Tensor) -> list[LayerKV]:
        layout, view, buffers = self.layout, self.format.view, iter(decode_buffers)
        on_card = self._memory[: layout.resident_bytes].split([n * layout.token_bytes for n in layout.resident_places])
        away = (count - first for count, first in zip(layout.places, layout.first_host_places, strict=True))
        on_host = host_rows(self, [count * layout.token_bytes for count in away], self._model.device)
        layers = []
        for places, resident, host in zip(layout.places, map(view, on_card), map(view, on_host), strict=True):
            buffer = Slot(view(next(buffers)), self._copier) if places > len(resident) else None
            layers.append(LayerKV(places, resident, host, buffer))
        return layers

    def clear(self) -> None:
        self.length = self._stored = 0

    # A prompt, a layer at a time.

    def begin_prompt(self, tokens: int) -> Tensor | None:
        """Memory for the prompt's hidden state [tokens, hidden], if prefill borrows that."""
        for layer, first_on_host in zip(self._layers, self.layout.first_host_places, strict=True):
            layer.card_places = first_on_host
        if not self.layout.borrowed_bytes:
            return None
        hidden = self.layout.hidden
        return self._memory[: self.layout.hidden_bytes].view(self._model.dtype)[: tokens * hidden].view(tokens, hidden)

    @contextmanager
    def whole_layer(self, index: int, tokens: int) -> Iterator[Tensor]:
        """Room for the prompt's exact KV in one layer, stored on leaving."""
        layer, exact = self._layers[index], self.layout.is_exact
        if exact and tokens <= layer.card_places:
            yield layer.resident[:tokens]
            return
        slot = self._prompt_ring.next_slot()
        with slot.computing() as buffer:
            yield buffer[:tokens]
            if not exact:
                for start in range(0, tokens, self.layout.settings.step_tokens):
                    kv = buffer[start : min(start + self.layout.settings.step_tokens, tokens)]
                    self._store(layer, self.format.prepare(index, kv, start), start)
        if exact:
            layer.take_from(slot, 0, tokens)

    def finish_prompt(self, tokens: int) -> None:
        """The hidden state from `begin_prompt` is lost: the layers that lent their memory come back from the host."""
        self.length = self._stored = tokens
        for layer in self._layers:
            if layer.card_places < len(layer.resident):
                layer.card_places = len(layer.resident)
                slot = Slot(layer.resident, self._copier)
                slot.load(layer.host[: min(tokens, layer.card_places)])
                with slot.computing():  # all later work waits for the copy
                    pass

    # Further tokens, through all layers.

    @contextmanager
    def step(self, tokens: int) -> Iterator[None]:
        """Appends tokens: inside, call `attend` once for each layer, in order."""
        if tokens > 1:
            self._empty_decode_buffers()
        runs = (run for layer in self._layers if layer.decode_buffer for run in self._past(layer))
        self._prefetch = Prefetch(self._ring, (run.stored for run in runs if not run.on_card))
        try:
            yield
        finally:
            del self._prefetch
        self.length += tokens
        if tokens > 1 or self.length <= max(self.layout.resident_places):
            self._stored = self.length
        elif self.length - self._stored == self.layout.decode_tokens:
            self._empty_decode_buffers()

    def is_resident(self, index: int) -> bool:
        """Whether all of a layer's places are on the card."""
        return self._layers[index].decode_buffer is None

    def attend_at(self, position: Tensor, index: int, qkv: Tensor, kernels: Kernels) -> Tensor:
        """`attend`, for one token of a resident layer. Only the card knows its position, so a graph can hold this."""
        return self.format.attend_at(position, index, self._layers[index].resident, qkv, kernels)

    def attend(self, index: int, q: Tensor, kv: Tensor, kind: Callable[..., Attention] = Attention) -> Tensor:
        """Stores the step's KV, and attends over all that the layer can see."""
        layer, start, stop = self._layers[index], self.length, self.length + len(q)
        attention = kind(self.format.turn(q), start, self.layout.shape.windows[index])
        kv = self.format.prepare(index, kv, start)
        if len(q) == 1 and (layer.decode_buffer is None or stop <= layer.card_places):
            self._attend_in_place(layer, kv, attention)  # one query sees all places, so their order does not matter
        elif self.layout.is_exact and stop <= layer.card_places:
            self._attend_in_place(layer, kv, attention)
        elif len(q) == 1:
            self._attend_decode_buffer(layer, kv, attention)
            self._attend_past(layer, attention)
        else:
            attention.add(kv, start)
            self._attend_past(layer, attention)
            self._store(layer, kv, start)  # last, since a sliding layer writes over its past
        return self.format.turn(attention.result())

    def _attend_in_place(self, layer: LayerKV, kv: Tensor, attention: Attention) -> None:
        place, stop = self.length % layer.places, self.length + len(kv)
        self.format.write(layer.resident[place : place + len(kv)], kv)
        self.format.read(attention, layer.resident[:stop], max(stop - layer.places, 0))

    def _attend_decode_buffer(self, layer: LayerKV, kv: Tensor, attention: Attention) -> None:
        assert layer.decode_buffer is not None
        held = self.length - self._stored + 1
        unseen = max(held - layer.places, 0)
        with layer.decode_buffer.computing() as buffer:
            self.format.write(buffer[held - 1 : held], kv)
            self.format.read(attention, buffer[unseen:held], self._stored + unseen)

    def _attend_past(self, layer: LayerKV, attention: Attention) -> None:
        for run in self._past(layer):
            if run.on_card:
                self.format.read(attention, run.stored, run.first)
            else:
                with self._prefetch.take() as stored:
                    self.format.read(attention, stored, run.first)

    def _past(self, layer: LayerKV) -> Iterator[Run]:
        """The stored tokens that this step can see."""
        return layer.runs(max(self.length - layer.places + 1, 0), self._stored, self.layout.slot_tokens)

    def _store(self, layer: LayerKV, prepared: Tensor, start: int) -> None:
        for run in layer.runs(start, start + len(prepared)):
            kv = prepared[run.first - start :][: len(run.stored)]
            if run.on_card:
                self.format.write(run.stored, kv)
                continue
            slot = self._outbox.next_slot()
            with slot.computing() as buffer:
                self.format.write(buffer[: len(kv)], kv)
            slot.store(run.stored)

    def _empty_decode_buffers(self) -> None:
        for layer in self._layers:
            if layer.decode_buffer is not None:
                layer.take_from(layer.decode_buffer, self._stored, self.length)
        self._stored = self.length
