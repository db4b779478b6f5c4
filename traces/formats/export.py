"""A trace as a snapshot that PyTorch's memory viewer (pytorch.org/memory_viz) opens, whichever allocator made it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from ...allocators.snapshots import NO_POOL, OF_A_BACKEND, Stack, segment_with
from ..format import Kind, Trace
from ..ranges import blocks_in, extents, segments_before
from .private_pools import private_streams, with_pools_held


def to_snapshot(trace: Trace) -> dict[str, Any]:
    if trace.has_segments:
        return _snapshot(trace, segments_before(trace, len(trace)))
    # The viewer needs segments, so a backend's are made up. Those of its private pools are blocks within them.
    held = with_pools_held(trace)
    blocks_only = replace(held, events=held.events[~np.isin(held.events["kind"], (Kind.RESERVE, Kind.RELEASE))])
    facts = {"allocator": trace.allocator, "card_bytes": trace.card_bytes, "cap_bytes": trace.cap_bytes}
    return _snapshot(blocks_only, extents(blocks_only)) | {OF_A_BACKEND: facts}


def _snapshot(trace: Trace, segments: list[tuple[int, int, Hashable]]) -> dict[str, Any]:
    shared: dict[tuple[str, int, str], dict[str, Any]] = {}
    stacks = [
        [shared.setdefault(frame, dict(zip(("filename", "line", "name"), frame, strict=True))) for frame in site]
        for site in trace.sites
    ]
    expandable = trace.allocator == "expandable"
    actions = {
        Kind.ALLOC: ("alloc",),
        Kind.FREE: ("free_requested", "free_completed"),
        Kind.RESERVE: ("segment_map" if expandable else "segment_alloc",),
        Kind.RELEASE: ("segment_unmap" if expandable else "segment_free",),
        Kind.OOM: ("oom",),
    }
    pool_ids = {stream: (0, stream) for stream in private_streams(trace).tolist()}
    events, reserved = [], 0
    for address, size, site, stream, kind in trace.events.tolist():
        reserved += size * ((kind == Kind.RESERVE) - (kind == Kind.RELEASE))
        where = {"addr": address}
        if kind == Kind.OOM:
            where = {"device_free": max(trace.cap_bytes - reserved, 0)} if trace.cap_bytes and reserved else {}
        for action in actions.get(kind, ()):
            events.append(
                {
                    "action": action,
                    **where,
                    "size": size,
                    "stream": stream,
                    "pool_id": pool_ids.get(stream, NO_POOL),
                    "time_us": len(events),
                    "frames": stacks[site],
                }
            )
    live = np.sort(trace.live_before(len(trace)), order="address")

    def blocks(address: int, total: int) -> list[tuple[int, int, Stack]]:
        return [(start, size, stacks[site]) for start, size, site, *_ in blocks_in(live, address, total).tolist()]

    return {
        "segments": [
            segment_with(address, total, blocks(address, total))
            | {"stream": stream, "segment_pool_id": pool_ids.get(stream, NO_POOL), "is_expandable": expandable}
            for address, total, stream in segments
        ],
        "device_traces": [events],
        "allocator_settings": {"expandable_segments": expandable},
        "external_annotations": [],
    }
