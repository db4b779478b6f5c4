"""Makes a well-formed trace from a recording that may have begun mid-run, or have gaps."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from .events import MOST_BYTES, MOST_EVENTS, EventLog, Kind
from .format import EVENT, Trace, TraceError


class Builder(EventLog):
    def build(self, start_segments: Iterable[tuple[int, int, Hashable]] = (), **meta: Any) -> Trace:
        """`start_segments` are address, bytes and stream. `meta` are fields of Trace."""
        start = [(at, size, 0, self.stream(stream), Kind.RESERVE) for at, size, stream in start_segments]
        start += [(at, size, site, on, Kind.ALLOC) for at, (size, on, site) in sorted(self.start_blocks.items())]
        if len(self) + len(start) > MOST_EVENTS:
            raise TraceError(f"it has more than the limit of {MOST_EVENTS:,} events")
        start_events = np.array(start, EVENT)
        if start_events.tolist() != start:  # NumPy rounds fractions and parses text, so 0.5 bytes would become none
            raise TraceError("its starting state has an address or a size that is not a whole number")
        events = np.concatenate([start_events, np.frombuffer(self.events, EVENT)])
        if events["bytes"].max(initial=0) > MOST_BYTES:
            raise TraceError("it has a block of more than 128 TiB")
        trace = Trace(events, list(self.sites), start_events=len(start), **meta)
        if self.gaps:
            trace.notes.append(f"the recording has gaps: {self.gaps} allocations or frees lack their partner")
        return trace
