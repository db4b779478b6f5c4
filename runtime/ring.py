"""Device buffers that compute and a copy stream take turns with. All ordering between streams is in `Slot`."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass
class Traffic:
    h2d_bytes: int = 0
    d2h_bytes: int = 0


class Copier:
    """A copy stream. Its copies run in order, so what it wrote to the host it can read back without a wait."""

    def __init__(self, device: torch.device, traffic: Traffic) -> None:
        self.stream: Any = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.traffic = traffic


class Slot:
    """One buffer, with an event in each direction."""

    def __init__(self, buffer: Tensor, copier: Copier) -> None:
        self.buffer, self._copier = buffer, copier
        if copier.stream is not None:
            self._computed: Any = torch.cuda.Event()
            self._copied: Any = torch.cuda.Event()
            # The allocator may have just taken this memory back from a tensor that compute is still working on.
            self._computed.record(torch.cuda.current_stream(buffer.device))

    @contextmanager
    def computing(self) -> Iterator[Tensor]:
        if self._copier.stream is None:
            yield self.buffer
            return
        compute = torch.cuda.current_stream(self.buffer.device)
        compute.wait_event(self._copied)
        try:
            yield self.buffer
        finally:
            self._computed.record(compute)

    def load(self, host: Tensor) -> None:
        self._copy(self.buffer[: len(host)], host)
        self._copier.traffic.h2d_bytes += host.nbytes

    def store(self, host: Tensor, first: int = 0) -> None:
        self._copy(host, self.buffer[first : first + len(host)])
        self._copier.traffic.d2h_bytes += host.nbytes

    def _copy(self, target: Tensor, source: Tensor) -> None:
        if (stream := self._copier.stream) is None:
            target.copy_(source)
            return
        stream.wait_event(self._computed)
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)
        self._copied.record(stream)


class Ring:
    def __init__(self, buffers: Iterable[Tensor], copier: Copier) -> None:
        self.slots = [Slot(buffer, copier) for buffer in buffers]
        self._turns = itertools.cycle(self.slots)

    def next_slot(self) -> Slot:
        return next(self._turns)


class Prefetch:
    """Brings host tensors to the card in order, as far ahead of their use as the ring has slots."""

    def __init__(self, ring: Ring, sources: Iterable[Tensor]) -> None:
        self._ring, self._sources = ring, iter(sources)
        self._loading: deque[tuple[Slot, int]] = deque()
        for _ in ring.slots:
            self._load_next()

    def _load_next(self) -> None:
        if (source := next(self._sources, None)) is not None:
            slot = self._ring.next_slot()
            slot.load(source)
            self._loading.append((slot, len(source)))

    @contextmanager
    def take(self) -> Iterator[Tensor]:
        slot, length = self._loading.popleft()
        with slot.computing() as buffer:
            yield buffer[:length]
        self._load_next()
