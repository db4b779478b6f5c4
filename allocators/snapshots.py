"""Adds the wrapper's blocks to PyTorch's memory snapshots and history, where PyTorch has only its private pools.

This works on the dictionaries that Python gets, since the structures behind them change with most releases.
"""

from __future__ import annotations

import ctypes
import heapq
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..devices.device import PAGE_BYTES
from ..devices.patching import Original, wrap
from .core import BooksEntry, address_of, core
from .interface import Allocator

Stack = list[dict[str, Any]]
NO_POOL = (0, 0)
# In a snapshot whose segments are made up for the viewer, but for those of private pools. It has the allocator's name,
# and its `card_bytes` and `cap_bytes` where they are known.
OF_A_BACKEND = "alloclab"


def segment_with(address: int, total_bytes: int, blocks: Iterable[tuple[int, int, Stack]]) -> dict[str, Any]:
    """As a snapshot has one. Each live block is its address, bytes and stack, in order of address."""
    listed, at, used_bytes = [], address, 0
    for start, size, stack in [*blocks, (address + total_bytes, 0, [])]:
        if start > at:
            listed.append({"address": at, "size": start - at, "requested_size": 0, "state": "inactive", "frames": []})
        if size:
            state = {"state": "active_allocated", "frames": stack}
            listed.append({"address": start, "size": size, "requested_size": size, **state})
        at, used_bytes = start + size, used_bytes + size
    return {
        "device": 0,
        "address": address,
        "total_size": total_bytes,
        **dict.fromkeys(("allocated_size", "active_size", "requested_size"), used_bytes),
        "stream": 0,
        "segment_type": "small" if total_bytes == PAGE_BYTES else "large",
        "segment_pool_id": NO_POOL,
        "is_expandable": False,
        "frames": [],
        "blocks": listed,
    }


def _read_books() -> tuple[Sequence[BooksEntry], Sequence[BooksEntry]]:
    """The live blocks, and the history."""
    blocks, events = ctypes.c_size_t(), ctypes.c_size_t()
    address = core().books_read(ctypes.byref(blocks), ctypes.byref(events))
    entries = (BooksEntry * (blocks.value + events.value))()
    ctypes.memmove(entries, address or 0, ctypes.sizeof(entries))
    return entries[: blocks.value], entries[blocks.value :]


def _stretches(entries: Iterable[BooksEntry]) -> list[list[int]]:
    """The start and end of each run of addresses that has no hole as large as a private pool's smallest segment."""
    found: list[list[int]] = []
    for start, end in sorted({(entry.address, entry.address + entry.bytes) for entry in entries}):
        if found and start - found[-1][1] < PAGE_BYTES:
            found[-1][1] = max(found[-1][1], end)
        else:
            found.append([start, end])
    return found


class Snapshots:
    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self._stacks: list[Stack] = [[]]  # by site
        self._clear_history: Callable[[], object] = lambda: None  # of PyTorch's own events
        self._has_proven = False
        core().sites_start_for_history(self._site_here)
        wrap("torch._C:_cuda_record_memory_history")(self._record)
        wrap("torch._C:_cuda_record_memory_history_legacy")(self._record_the_old_way)
        wrap("torch._C:_cuda_memorySnapshot")(self._snapshot)

    def forget_proof(self) -> None:
        """Only the first card's leaves events with PyTorch."""
        if not self._has_proven:
            self._clear_history()
        self._has_proven = True

    def _site_here(self) -> int:
        caller = sys._getframe().f_back
        frames = traceback.walk_stack(caller) if caller else ()
        stack = [{"filename": at.f_code.co_filename, "line": line, "name": at.f_code.co_name} for at, line in frames]
        self._stacks.append(stack)
        return len(self._stacks) - 1

    def _record(self, record: Original, *args: Any) -> None:
        record(*args)
        self._clear_history = lambda: (record(None, *args[1:]), record(*args))
        enabled, context, _stacks, most_events, clear, *_ = *args, False  # older releases cannot clear
        self._follow(bool(enabled), bool(context), most_events if enabled == "all" else 0, clear)

    def _record_the_old_way(self, record: Original, *args: Any) -> None:
        record(*args)
        self._clear_history = lambda: (record(False, *args[1:]), record(*args))
        enabled, context, most_events, *_ = args
        self._follow(enabled, context, most_events, clear=False)

    def _follow(self, enabled: bool, with_stacks: bool, most_events: int, clear: bool) -> None:
        find_site = address_of(core().sites_find_for_history) if enabled and with_stacks else None
        core().books_record(find_site, most_events if enabled else 0, clear or not enabled)

    def _snapshot(self, take: Original, *args: Any) -> dict[str, Any]:
        """Its argument may name a pool, and then whether the history is wanted."""
        snapshot, asked = take(*args), (args[0] if args else None) or NO_POOL
        if asked[:2] != NO_POOL:
            return snapshot
        books, traces = _read_books(), snapshot["device_traces"]
        for card in {entry.card for entries in books for entry in entries}:
            blocks, events = ([entry for entry in entries if entry.card == card] for entries in books)
            snapshot["segments"] += [each | {"device": card} for each in self._segments(blocks, events)]
            if events and all(asked[2:]):
                traces[card] = list(heapq.merge(traces[card], self._events(events), key=lambda each: each["time_us"]))
        snapshot["segments"].sort(key=lambda segment: segment["address"])
        return snapshot | {OF_A_BACKEND: self._facts(traces)}

    def _facts(self, traces: list[list[dict[str, Any]]]) -> dict[str, Any]:
        facts: dict[str, Any] = {"allocator": self._allocator.name}
        for card, trace in enumerate(traces):
            failures = [event for event in trace if event["action"] == "oom"]
            if failures and (oom := (served := self._allocator.on_card(card)).last_oom()):
                facts["card_bytes"] = oom.reserved_bytes + failures[-1]["device_free"]
                facts["cap_bytes"] = min(facts["card_bytes"], served.room.cap_bytes)
        return facts

    def _segments(self, blocks: Sequence[BooksEntry], events: Sequence[BooksEntry]) -> list[dict[str, Any]]:
        """A backend has no segments in PyTorch's sense, but the viewer needs one around every block that it shows."""
        left, segments = sorted(blocks, key=lambda block: -block.address), []
        for start, end in _stretches([*blocks, *events]):
            inside = []
            while left and left[-1].address < end:
                block = left.pop()
                inside.append((block.address, block.bytes, self._stacks[block.site]))
            segments.append(segment_with(start, end - start, inside))
        return segments

    def _events(self, events: Sequence[BooksEntry]) -> list[dict[str, Any]]:
        return [
            {
                "action": action,
                "addr": event.address,
                "size": event.bytes,
                "stream": event.stream,
                "pool_id": NO_POOL,
                "time_us": event.time_us,
                "frames": self._stacks[event.site],
            }
            for event in events
            for action in (("free_requested", "free_completed") if event.is_free else ("alloc",))
        ]
