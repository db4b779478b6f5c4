"""Reads PyTorch's memory snapshots, in every layout since 2.1.

A snapshot has the allocator's state at the end, and the latest events. The state at the start is found by
undoing those events.
"""

from __future__ import annotations

import bisect
import re
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from ...devices.device import PAGE_BYTES
from ...devices.units import MIB, format_bytes
from ..builder import Builder
from ..format import MOST_BYTES, Kind, Trace, TraceError
from ..ranges import Ranges
from .private_pools import POOL_FRAME, private_streams

_RESERVES, _RELEASES = ("segment_alloc", "segment_map"), ("segment_free", "segment_unmap")
_NATIVE_FILE = re.compile(r"^(\?\?)?$|\.(c|cc|cpp|cu|cuh|h|hpp|S|so[.\d]*)$")
_TORCH_OPTIONS = ("max_split_size_mb", "max_non_split_rounding_mb", "garbage_collection_threshold")


class _InPool(NamedTuple):
    pool: tuple[int, ...]
    stream: int


class EventReader:
    """Feeds a snapshot's events to a builder. The recorder uses it too."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._sites: dict[tuple[int, ...], int] = {}

    def site(self, frames: list[dict[str, Any]] | None) -> int:
        key = tuple(map(id, frames or ()))  # one snapshot shares each frame between its stacks
        if (known := self._sites.get(key)) is None:
            stack = ((str(each["filename"]), int(each["line"]), str(each["name"])) for each in frames or ())
            known = self._sites[key] = self._builder.site(each for each in stack if not _NATIVE_FILE.search(each[0]))
        return known

    def segment_site(self, stream: Hashable) -> int:
        return self._builder.site([POOL_FRAME]) if isinstance(stream, _InPool) else 0

    def read(self, events: list[dict[str, Any]], *, releases_mean_empty_cache: bool) -> None:
        builder, releasing = self._builder, False
        # A replay makes by itself the releases that a full card forced, if an OOM tells it how large the card was.
        card_is_known = releases_mean_empty_cache and any(event["action"] == "oom" for event in events)
        completes = any(event["action"] == "free_completed" for event in events)
        frees = ("free_completed",) if completes or not releases_mean_empty_cache else ("free_requested", "free")
        for index, event in enumerate(events):
            action, stream = event["action"], _stream_of(event, "pool_id")
            if action == "alloc":
                builder.alloc(event["addr"], event["size"], stream, self.site(event.get("frames")))
                releasing = False
            elif action in frees:
                builder.free(event["addr"], event["size"], stream)
                releasing = False
            elif action in _RESERVES:
                builder.add(Kind.RESERVE, event["addr"], event["size"], stream, self.segment_site(stream))
            elif action in _RELEASES:
                if releases_mean_empty_cache and not releasing and not (card_is_known and _is_forced(events, index)):
                    builder.add(Kind.EMPTY_CACHE)
                builder.add(Kind.RELEASE, event["addr"], event["size"], stream)
                releasing = True
            elif action == "oom":
                size = min(event["size"], MOST_BYTES)
                builder.add(Kind.OOM, 0, size, stream, self.site(event.get("frames")))


def _stream_of(item: dict[str, Any], pool_key: str) -> Hashable:
    """Of an event or a segment. Each stream of each private pool has blocks of its own, and so counts as a stream."""
    stream, pool = item.get("stream", 0), item.get(pool_key)
    return _InPool(tuple(pool), stream) if pool and any(pool) else stream


def _is_forced(events: list[dict[str, Any]], release: int) -> bool:
    """Such a release has the stack of the request that follows it."""
    following = (events[index] for index in range(release, len(events)) if events[index]["action"] not in _RELEASES)
    request = next(following, {})
    same_stack = request.get("frames") and request["frames"] == events[release].get("frames")
    return request.get("action") == "oom" or bool(request.get("action") in _RESERVES and same_stack)


def from_snapshot(snapshot: Any, device_index: int | None) -> Trace:
    if isinstance(snapshot, list):  # torch.cuda.memory_snapshot()
        snapshot = {"segments": snapshot}
    if not isinstance(snapshot, dict) or not isinstance(snapshot.get("segments"), list):
        raise TraceError("it is not a PyTorch memory snapshot: it has no list of `segments`")
    recorded = snapshot.get("device_traces") or []
    devices = {each.get("device", 0) for each in snapshot["segments"]} | {i for i, each in enumerate(recorded) if each}
    if not devices:
        raise TraceError("the snapshot is empty: it has no segments and no events")
    if device_index is not None and device_index not in devices:
        raise TraceError(f"it has nothing for device {device_index}, only for {sorted(devices)}")
    traces = {
        index: _one_device(snapshot, index, recorded[index] if 0 <= index < len(recorded) else [])
        for index in (sorted(devices) if device_index is None else [device_index])
    }
    chosen = max(traces, key=lambda index: (traces[index].final_oom is not None, traces[index].peak_live_bytes))
    if len(traces) > 1:
        peaks = ", ".join(f"{index}: {format_bytes(each.peak_live_bytes)}" for index, each in traces.items())
        traces[chosen].notes.append(
            f"this is device {chosen} of several (peak live {peaks}); device_index picks another"
        )
    return traces[chosen]


def _one_device(snapshot: dict[str, Any], index: int, events: list[dict[str, Any]]) -> Trace:
    segments = [each for each in snapshot["segments"] if each.get("device", 0) == index]
    events = _with_pool_ids(events, segments)
    builder = Builder()
    reader = EventReader(builder)
    reader.read(events, releases_mean_empty_cache=True)
    for segment in segments:
        for address, size, frames in _live_blocks(segment):
            builder.was_live_at_start(address, size, _stream_of(segment, "segment_pool_id"), reader.site(frames))

    settings = snapshot.get("allocator_settings") or {}
    expandable = any(each.get("is_expandable") for each in segments) or any(
        e["action"] == "segment_map" for e in events
    )
    held = Ranges(merge=expandable)
    for segment in segments:
        held.add(segment["address"], segment["total_size"], _stream_of(segment, "segment_pool_id"))
    for event in reversed(events):
        if event["action"] in _RESERVES:
            held.remove(event["addr"], event["size"])
        elif event["action"] in _RELEASES:
            held.add(event["addr"], event["size"], _stream_of(event, "pool_id"))

    allocator = "expandable" if expandable else "caching"
    start_sites = [reader.segment_site(stream) for _, _, stream in held]
    options = options_in(settings)
    trace = builder.build(held, source="a PyTorch snapshot", allocator=allocator, allocator_options=options)
    trace.events["site"][: len(start_sites)] = start_sites
    _find_card(trace, [event.get("device_free") for event in events if event["action"] == "oom"])
    if not events:
        trace.notes.append("the snapshot has no events, only its final state: call _record_memory_history() earlier")
    elif trace.start_events:
        trace.notes.append("the recording began mid-run or wrapped, so its starting state is rebuilt")
    if len(private_streams(trace)):
        trace.notes.append("a replay counts all the memory of private pools, as of CUDA graphs, as live")
    return trace


def _with_pool_ids(events: list[dict[str, Any]], segments: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Older releases name a pool only in its segments, so an event's pool is found from its address."""
    private = sorted(
        (each["address"], each["address"] + each["total_size"], tuple(each["segment_pool_id"]))
        for each in segments
        if any(each.get("segment_pool_id") or ())
    )
    if not private or any("pool_id" in event for event in events):
        return events
    named = []
    for event in reversed(events):
        address = event.get("addr", 0)
        index = bisect.bisect_right(private, address, key=lambda each: each[1])
        if index < len(private) and private[index][0] <= address:
            event = event | {"pool_id": private[index][2]}
            if event["action"] in _RESERVES and address == private[index][0]:
                del private[index]  # before it was taken, its addresses were another segment's
        named.append(event)
    return named[::-1]


def _live_blocks(segment: dict[str, Any]) -> Iterator[tuple[int, int, Any]]:
    address = segment["address"]
    for block in segment["blocks"]:
        if block["state"] != "inactive":
            history = (block.get("history") or [{}])[0]  # where older layouts keep the stack
            size = block.get("requested_size") or history.get("real_size") or block["size"]
            yield block.get("address", address), size, block.get("frames") or history.get("frames")
        address += block["size"]


def options_in(settings: dict[str, Any]) -> dict[str, Any]:
    text = "".join(str(settings.get(key) or "") for key in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"))
    options: dict[str, Any] = {}
    for key, value in re.findall(r"(\w+):(\[[^\]]*\]|[\d.]+)", text.replace(" ", "")):
        if key in (*_TORCH_OPTIONS, "roundup_power2_divisions"):
            options[key] = value if value.startswith("[") else float(value) if "." in value else int(value)
    if 0 < settings.get("max_split_size", -1) < MOST_BYTES:
        options["max_split_size_mb"] = settings["max_split_size"] // MIB
    if settings.get("garbage_collection_threshold"):
        options["garbage_collection_threshold"] = settings["garbage_collection_threshold"]
    if len(divisions := set((settings.get("roundup_power2_divisions") or {}).values())) == 1 and any(divisions):
        options["roundup_power2_divisions"] = divisions.pop()
    return options


def _find_card(trace: Trace, free_at_ooms: list[int | None]) -> None:
    """At an OOM, what the allocator held and what the device had free add up to all that it could ever have."""
    if not free_at_ooms or (free := free_at_ooms[-1]) is None:
        return
    index, reserved = int(trace.where(Kind.OOM)[-1]), trace.reserved_bytes()
    card = max(int(reserved[index]) + int(free), 0)
    request = int(trace.events["bytes"][index])
    segment = 20 * MIB if MIB < request < 10 * MIB or trace.allocator == "expandable" else PAGE_BYTES
    if trace.final_oom is None:  # it went on, so it had at least what it went on to use
        card = max(card, int(reserved.max()))
    trace.card_bytes = trace.cap_bytes = min(card, MOST_BYTES)
    if trace.final_oom is not None and free >= -(-request // segment) * segment + segment:
        trace.cap_bytes = min(max(int(reserved.max()), 0), trace.card_bytes)
        trace.notes.append(
            "the card had room at the OOM, so a memory fraction was set; the most reserved stands in for it"
        )
