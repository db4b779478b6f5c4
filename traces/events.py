"""The events of a trace as they are recorded. A job's own Python runs this, so it needs only the standard library."""

from __future__ import annotations

import struct
from collections.abc import Hashable, Iterable
from enum import IntEnum

MOST_EVENTS = 50_000_000
MOST_BYTES = 1 << 47  # of one block

Frame = tuple[str, int, str]  # file, line, function
POOL_FRAME: Frame = ("<private pool>", 0, "segment")

KINDS = ("parameters", "gradients", "optimizer", "kv", "activations", "other")  # what a block is for
PARAMETERS, GRADIENTS, OPTIMIZER, KV, ACTIVATIONS, OTHER = range(len(KINDS))
STEP_PHASE = "step"  # the phases "step 2", "step 3" and so on begin where an optimizer step ends
EVALUATION_PHASE = "evaluation"


class Kind(IntEnum):
    ALLOC = 0
    FREE = 1  # when the memory can be reused, which is later than the program's free if another stream uses it
    RESERVE = 2  # the allocator took this range from the device
    RELEASE = 3
    EMPTY_CACHE = 4
    OOM = 5  # a request that failed; it has no address


_EVENT = struct.Struct("<QQIHH")  # as `format.EVENT`
EVENT_BYTES, _pack = _EVENT.size, _EVENT.pack
_ALLOC, _FREE = int(Kind.ALLOC), int(Kind.FREE)
_DEEPEST = 64


class EventLog:
    """Keeps allocations and frees paired, though a recording may have begun mid-run, or have gaps."""

    def __init__(self) -> None:
        self.sites: list[list[Frame]] = [[]]
        self._site_ids: dict[tuple[Frame, ...], int] = {(): 0}
        self._streams: dict[Hashable, int] = {0: 0}
        self.events = bytearray()
        self.live: dict[int, int] = {}  # address -> bytes
        self.seen: set[int] = set()
        self.start_blocks: dict[int, tuple[int, int, int]] = {}  # address -> bytes, stream, site
        self.gaps = 0

    def __len__(self) -> int:
        return len(self.events) // EVENT_BYTES

    def with_same_sites(self) -> EventLog:
        """An empty log, for another card of the same program."""
        log = EventLog()
        log.sites, log._site_ids = self.sites, self._site_ids
        return log

    def site(self, frames: Iterable[Frame]) -> int:
        stack = tuple(frames)[:_DEEPEST]
        if (known := self._site_ids.get(stack)) is None:
            known = self._site_ids[stack] = len(self.sites)
            self.sites.append(list(stack))
        return known

    def stream(self, handle: Hashable) -> int:
        return self._streams.setdefault(handle, len(self._streams))

    def add(self, kind: Kind, address: int = 0, size: int = 0, stream: Hashable = 0, site: int = 0) -> None:
        self.events += _pack(address, size, site, self.stream(stream), kind)

    def extend(self, events: bytes | memoryview) -> None:
        """Events that are known to pair."""
        self.events += events

    def alloc(self, address: int, size: int, stream: Hashable, site: int = 0) -> None:
        if not size:
            return
        if address in self.live:  # its free was not recorded
            self.gaps += 1
            self.free(address, size, stream)
        self.live[address] = size
        self.seen.add(address)
        self.events += _pack(address, size, site, self.stream(stream), _ALLOC)

    def free(self, address: int, size: int, stream: Hashable, site: int = 0) -> None:
        if address in self.live:
            size = self.live.pop(address)
        elif not size:
            return
        elif address in self.seen:  # its allocation was not recorded
            self.gaps += 1
            return
        else:
            self.was_live_at_start(address, size, stream, site)
        self.events += _pack(address, size, 0, self.stream(stream), _FREE)

    def was_live_at_start(self, address: int, size: int, stream: Hashable, site: int) -> None:
        if size and address not in self.seen:
            self.seen.add(address)
            self.start_blocks[address] = size, self.stream(stream), site
