"""Reads the events and settings in PyTorch's memory history. The probe does too, so this needs only the standard
library."""

from __future__ import annotations

import bisect
import re
from collections.abc import Hashable
from typing import Any, NamedTuple

from ..devices.units import MIB
from .events import MOST_BYTES, POOL_FRAME, EventLog, Kind

RESERVES, RELEASES = ("segment_alloc", "segment_map"), ("segment_free", "segment_unmap")
_NATIVE_FILE = re.compile(r"^(\?\?)?$|\.(c|cc|cpp|cu|cuh|h|hpp|S|so[.\d]*)$")
_TORCH_OPTIONS = ("max_split_size_mb", "max_non_split_rounding_mb", "garbage_collection_threshold")


class _InPool(NamedTuple):
    pool: tuple[int, ...]
    stream: int


class EventReader:
    """Feeds a snapshot's events to a builder."""

    def __init__(self, builder: EventLog) -> None:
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
            action, stream = event["action"], stream_of(event, "pool_id")
            if action == "alloc":
                builder.alloc(event["addr"], event["size"], stream, self.site(event.get("frames")))
                releasing = False
            elif action in frees:
                builder.free(event["addr"], event["size"], stream)
                releasing = False
            elif action in RESERVES:
                builder.add(Kind.RESERVE, event["addr"], event["size"], stream, self.segment_site(stream))
            elif action in RELEASES:
                if releases_mean_empty_cache and not releasing and not (card_is_known and _is_forced(events, index)):
                    builder.add(Kind.EMPTY_CACHE)
                builder.add(Kind.RELEASE, event["addr"], event["size"], stream)
                releasing = True
            elif action == "oom":
                size = min(event["size"], MOST_BYTES)
                builder.add(Kind.OOM, 0, size, stream, self.site(event.get("frames")))


def stream_of(item: dict[str, Any], pool_key: str) -> Hashable:
    """Of an event or a segment. Each stream of each private pool has blocks of its own, and so counts as a stream."""
    stream, pool = item.get("stream", 0), item.get(pool_key)
    return _InPool(tuple(pool), stream) if pool and any(pool) else stream


def _is_forced(events: list[dict[str, Any]], release: int) -> bool:
    """Such a release has the stack of the request that follows it."""
    following = (events[index] for index in range(release, len(events)) if events[index]["action"] not in RELEASES)
    request = next(following, {})
    same_stack = request.get("frames") and request["frames"] == events[release].get("frames")
    return request.get("action") == "oom" or bool(request.get("action") in RESERVES and same_stack)


def with_pool_ids(events: list[dict[str, Any]], segments: list[dict[str, Any]]) -> list[dict[str, Any]]:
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
            if event["action"] in RESERVES and address == private[index][0]:
                del private[index]  # before it was taken, its addresses were another segment's
        named.append(event)
    return named[::-1]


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
