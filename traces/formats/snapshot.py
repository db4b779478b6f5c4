"""Reads PyTorch's memory snapshots, in every layout since 2.1.

A snapshot has the allocator's state at the end, and the latest events. The state at the start is found by
undoing those events.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...allocators.snapshots import OF_A_BACKEND
from ...devices.device import PAGE_BYTES
from ...devices.units import MIB, format_bytes
from ..builder import Builder
from ..format import MOST_BYTES, Kind, Trace, TraceError
from ..ranges import Ranges
from ..torch_history import RELEASES, RESERVES, EventReader, options_in, stream_of, with_pool_ids
from .private_pools import private_streams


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
    events = with_pool_ids(events, segments)
    builder = Builder()
    reader = EventReader(builder)
    reader.read(events, releases_mean_empty_cache=True)
    for segment in segments:
        for address, size, frames in _live_blocks(segment):
            builder.was_live_at_start(address, size, stream_of(segment, "segment_pool_id"), reader.site(frames))

    settings = snapshot.get("allocator_settings") or {}
    expandable = any(each.get("is_expandable") for each in segments) or any(
        e["action"] == "segment_map" for e in events
    )
    held = Ranges(merge=expandable)
    backend = snapshot.get(OF_A_BACKEND)
    for segment in segments:
        if not backend or any(segment["segment_pool_id"]):
            held.add(segment["address"], segment["total_size"], stream_of(segment, "segment_pool_id"))
    for event in reversed(events):
        if event["action"] in RESERVES:
            held.remove(event["addr"], event["size"])
        elif event["action"] in RELEASES:
            held.add(event["addr"], event["size"], stream_of(event, "pool_id"))

    allocator = "expandable" if expandable else "caching"
    start_sites = [reader.segment_site(stream) for _, _, stream in held]
    options = options_in(settings)
    trace = builder.build(held, source="a PyTorch snapshot", allocator=allocator, allocator_options=options)
    trace.events["site"][: len(start_sites)] = start_sites
    if backend:
        trace.allocator, trace.allocator_options = backend["allocator"] and str(backend["allocator"]), {}
        if backend.get("cap_bytes"):
            trace.cap_bytes = min(int(backend["cap_bytes"]), MOST_BYTES)
        if backend.get("card_bytes"):
            trace.card_bytes = min(int(backend["card_bytes"]), MOST_BYTES)
    else:
        _find_card(trace, [event.get("device_free") for event in events if event["action"] == "oom"])
    if not events:
        trace.notes.append("the snapshot has no events, only its final state: call _record_memory_history() earlier")
    elif trace.start_events:
        trace.notes.append("the recording began mid-run or wrapped, so its starting state is rebuilt")
    if len(private_streams(trace)):
        trace.notes.append("a replay counts all the memory of private pools, as of CUDA graphs, as live")
    return trace


def _live_blocks(segment: dict[str, Any]) -> Iterator[tuple[int, int, Any]]:
    address = segment["address"]
    for block in segment["blocks"]:
        if block["state"] != "inactive":
            history = (block.get("history") or [{}])[0]  # where older layouts keep the stack
            size = block.get("requested_size") or history.get("real_size") or block["size"]
            yield block.get("address", address), size, block.get("frames") or history.get("frames")
        address += block["size"]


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
