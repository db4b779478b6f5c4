"""What was live at one moment of a trace, and which source lines it belongs to."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from ..devices.units import format_bytes
from .format import OUR_PLUMBING, Frame, Trace, native
from .oom_record import Holder
from .ranges import gaps_in, segments_before
from .verdict import judge

_MOST_HOLDERS = 20
# Frames that pass a request on, and say nothing of why it was made.
_PLUMBING = re.compile(
    rf"(^|/)torch/|^<(frozen|kind>|lever>)|/(contextlib|threading)\.py$|/alloclab/compiled/|/torchinductor_|{OUR_PLUMBING}"
)
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python[\d.]+/")


def _show(frame: Frame) -> str:
    return f"{'/'.join(PurePath(frame[0]).parts[-2:]).lstrip('/')}:{frame[1]} in {frame[2]}"


def source_frames(stack: list[Frame]) -> list[Frame]:
    """The innermost frame that is not plumbing, and the one that led there if that says more."""
    frames = [frame for frame in stack if not _PLUMBING.search(frame[0])]
    frames = frames or [frame for frame in stack if re.search(r"(^|/)torch/(?!_|utils/_python|autograd/)", frame[0])]
    if not frames:
        return []
    for index in range(len(frames) - 2, -1, -1):
        if frames[index][2].endswith("comp>"):  # before Python 3.12 a comprehension has a frame of its own
            frames[index : index + 2] = [(*frames[index][:2], frames[index + 1][2])]
    inner, *outer = frames
    if any("/multiprocessing/" in frame[0] for frame in outer):  # which starts its children with `python -c`
        outer = [frame for frame in outer if frame[0] != "<string>"]
    callers = [frame for frame in outer if not _LIBRARY.search(frame[0])] if _LIBRARY.search(inner[0]) else []
    callers = callers or [frame for frame in outer[:1] if frame[0] == inner[0]]
    return [inner, *callers[:1]]


def source_line(stack: list[Frame]) -> str:
    return line_of(source_frames(stack))


def line_of(frames: Sequence[Frame]) -> str:
    return ", from ".join(map(_show, frames)) or "(no Python line: a small tensor, the backward pass, or not recorded)"


def bytes_by_line(trace: Trace, index: int) -> dict[str, tuple[int, int]]:
    """The bytes and the number of the blocks that are live just before this event, by source line."""
    live, lines = trace.live_before(index), {}
    sizes, counts = np.bincount(live["site"], live["bytes"].astype(float)), np.bincount(live["site"])
    for site in np.flatnonzero(counts):
        line = source_line(trace.sites[site])
        size, count = lines.get(line, (0, 0))
        lines[line] = size + int(sizes[site]), count + int(counts[site])
    return lines


def holders(trace: Trace, index: int, most: int = _MOST_HOLDERS) -> list[Holder]:
    """The blocks live just before this event, by source line, largest first."""
    found = [
        Holder(line=line, bytes=size, tensors=count) for line, (size, count) in bytes_by_line(trace, index).items()
    ]
    found.sort(key=lambda holder: -holder["bytes"])
    if rest := found[most:]:
        size, count = sum(each["bytes"] for each in rest), sum(each["tensors"] for each in rest)
        found[most:] = [Holder(line=f"({len(rest)} more lines)", bytes=size, tensors=count)]
    return found


def overlap_in(trace: Trace) -> str | None:
    """Why no figure of this trace can be trusted, if its allocator gave out memory that was in use."""
    events = np.ascontiguousarray(trace.events)
    if (index := native().trace_first_overlap(events.ctypes.data, len(events))) == len(events):
        return None
    request = f"{format_bytes(int(events['bytes'][index]))} at {source_line(trace.sites[events['site'][index]])}"
    return f"overlap: {trace.allocator} answered a request for {request} with memory that a live tensor was using"


def largest_free_block(trace: Trace, index: int) -> int | None:
    """Within what the allocator held. None for a pool, whose extent a trace does not record."""
    if not (segments := segments_before(trace, index)):
        return None
    return max((gap.bytes for gap in gaps_in(segments, trace, index)), default=0)


def describe_request(trace: Trace, index: int, card_bytes: int | None, cap_bytes: int | None) -> dict[str, Any]:
    """The `oom` field of a result, for the request at this event."""
    event = trace.events[index]
    requested, live = int(event["bytes"]), int(trace.live_before(index)["bytes"].sum())
    known = card_bytes is not None and cap_bytes is not None
    return {
        "verdict": judge(requested, live, card_bytes or 0, cap_bytes or 0) if known else "unknown",
        "requested_bytes": requested,
        "live_bytes": live,
        "card_bytes": card_bytes,
        "cap_bytes": cap_bytes,
        "phase": trace.phase_at(index),
        "event": index,
        "requested_at": source_line(trace.sites[event["site"]]),
        "holders": holders(trace, index),
    }
