"""What the memory view of a page draws for one trial. `page/memory.js` reads it."""

from __future__ import annotations

import heapq
import math
from typing import Any

import numpy as np

from ...devices.units import MIB, format_bytes
from ...traces.diagnose import source_line
from ...traces.format import Kind
from ...traces.kinds import kind_name
from ...traces.ranges import ROUNDING_BYTES, extents, gaps_in, segments_before
from ...trials.records.result import Result
from .blocks import Blocks
from .colours import kind_colour

_GAPS_LISTED = 6
_SLACK_BYTES = 8 * MIB  # extents are rounded up to whole pages
_STRETCHES = 1000  # in each of which the blocks that are left out have one total


class MemoryData:
    def __init__(self, blocks: Blocks, result: Result) -> None:
        self._blocks, self._trace = blocks, blocks.trace
        self._extents = extents(self._trace)
        self._span_bytes = sum(size for _, size, _ in self._extents)
        self._oom, reserved_bytes = result.get("oom", {}), result.get("peak_reserved_bytes", 0)

        # A pool records no segments, and nor does a replay. So the addresses that it used stand for what it held:
        # from the start if it took its whole cap, and otherwise only where that explains a failure.
        self._is_sparse = not self._trace.has_segments and self._span_bytes > reserved_bytes + _SLACK_BYTES
        took_its_cap = reserved_bytes >= (self._trace.cap_bytes or math.inf) and not self._is_sparse
        is_fragmented = blocks.failure is not None and self._oom.get("verdict") == "fragmentation"
        self._pool, self._pool_from = [], 0 if took_its_cap else blocks.focus
        if not self._trace.has_segments and (took_its_cap or is_fragmented):
            *others, (address, size, stream) = self._extents
            unused_bytes = max(reserved_bytes - self._span_bytes, 0) if took_its_cap else 0
            self._pool = [*others, (address, size + unused_bytes, stream)]
            self._span_bytes += unused_bytes if is_fragmented else 0

        events = {"the peak": blocks.peak} | ({} if blocks.failure is None else {"the failed request": blocks.failure})
        self._moments = [self._moment(name, event) for name, event in events.items()]

    def with_at_most(self, count: int) -> dict[str, Any]:
        """Blocks that are alike share a "sort", so that each is four small numbers, which compress well."""
        blocks, trace, kept = self._blocks, self._trace, self._most_telling(count)
        made = blocks.made[kept]
        sizes, size = np.unique(blocks.sizes[kept], return_inverse=True)
        shape = len(sizes), len(blocks.lines), len(blocks.kinds)
        likeness = np.ravel_multi_index((size, blocks.line[kept], blocks.kind[kept]), shape)
        sorts, sort = np.unique(likeness, return_inverse=True)
        size_of, line_of, kind_of = np.unravel_index(sorts, shape)
        addresses, address = np.unique(trace.events["address"][made], return_inverse=True)
        return {
            "events": len(trace),
            "startEvents": trace.start_events,
            "phases": trace.phases,
            "cap": trace.cap_bytes,
            "top": blocks.top_bytes(),
            "span": self._span_bytes,
            "kinds": [{"name": kind_name(kind), "colour": kind_colour(kind)} for kind in blocks.kinds],
            "lines": blocks.lines,
            "steady": blocks.steady_lines().tolist(),
            "sorts": {"bytes": sizes[size_of].tolist(), "line": line_of.tolist(), "kind": kind_of.tolist()},
            "places": self._places(addresses),
            "blocks": {
                "after": np.diff(made, prepend=0).tolist(),  # the events since the block before
                "lifetime": (blocks.freed[kept] - made).tolist(),
                "sort": sort.tolist(),
                "place": address.tolist(),
            },
            "sparse": self._is_sparse,
            "hasSegments": trace.has_segments,
            "reserves": self._reserves(),
            "moments": self._moments,
            "leftOut": None if kept.all() else blocks.bytes_at(~kept, blocks.fullest_events(_STRETCHES)).tolist(),
        }

    def _most_telling(self, count: int) -> np.ndarray:
        """Those that are live at the peak or the failure, then those that take the most room for the longest."""
        blocks = self._blocks
        area = blocks.sizes * (blocks.freed - blocks.made).astype(float)
        kept, is_central = np.zeros(len(area), bool), blocks.are_live(blocks.peak) | blocks.are_live(blocks.focus)
        kept[np.lexsort((area, is_central))[-count:] if count < len(area) else slice(None)] = True
        return kept

    def _places(self, addresses: Any) -> list[int]:
        """Where they lie once the addresses that were never used are cut out."""
        starts, sizes = np.array([each[:2] for each in self._extents], np.int64).T
        addresses = np.array(addresses, np.int64)
        extent = np.maximum(np.searchsorted(starts, addresses, "right") - 1, 0)
        return (addresses - starts[extent] + (np.cumsum(sizes) - sizes)[extent]).tolist()

    def _reserves(self) -> list[tuple[int, int, int]]:
        """The event, the place and the bytes of each range that was reserved. Negative bytes were released."""
        if not self._trace.has_segments:
            return [(self._pool_from, self._places([address])[0], size) for address, size, _ in self._pool]
        indices = np.flatnonzero(np.isin(self._trace.events["kind"], (Kind.RESERVE, Kind.RELEASE)))
        events = self._trace.events[indices]
        sizes = events["bytes"].astype(np.int64) * np.where(events["kind"] == Kind.RESERVE, 1, -1)
        return list(zip(indices.tolist(), self._places(events["address"]), sizes.tolist(), strict=True))

    def _moment(self, name: str, event: int) -> dict[str, Any]:
        """Exact, whichever blocks are left out."""
        blocks, trace = self._blocks, self._trace
        live = blocks.are_live(event)
        held = self._pool if self._pool and event >= self._pool_from else segments_before(trace, event + 1)
        gaps = list(gaps_in(held, trace, event + 1))
        free_bytes = sum(gap.bytes for gap in gaps)
        if self._pool and event == blocks.failure and {"reserved_bytes", "largest_free_bytes"} <= self._oom.keys():
            free_bytes = self._oom["reserved_bytes"] - int(blocks.live[event])  # the allocator's own figures
            gaps = [gap for gap in gaps if gap.bytes <= self._oom["largest_free_bytes"] + ROUNDING_BYTES]
        largest = heapq.nlargest(_GAPS_LISTED, gaps, key=lambda gap: gap.bytes)
        return {
            "name": name,
            "event": event,
            "live": int(blocks.live[event]),
            "request": blocks.requested_bytes if event == blocks.failure else 0,
            "requestedAt": source_line(trace.sites[trace.events["site"][event]]),
            "byKind": np.bincount(blocks.kind[live], blocks.sizes[live], len(blocks.kinds)).tolist(),
            "holdings": [each._asdict() for each in blocks.holdings(event)],
            "free": free_bytes,
            "gaps": [
                {"place": self._places([gap.address])[0], "bytes": gap.bytes}
                | {"below": self._neighbour(gap.below), "above": self._neighbour(gap.above)}
                for gap in largest
            ],
        }

    def _neighbour(self, event: int | None) -> dict[str, Any] | None:
        if event is None:
            return None
        block = np.searchsorted(self._blocks.made, event)
        size, line = int(self._blocks.sizes[block]), self._blocks.lines[self._blocks.line[block]]
        return {"made": event, "words": f"{format_bytes(size)} from {line}"}
