"""The diagnosis of one failed request: a result's `oom` field, and what `explain` prints. Unknown fields are absent."""

from __future__ import annotations

from typing import Any, Literal, cast

from typing_extensions import TypedDict  # pydantic takes no other before Python 3.12

from .verdict import Verdict

ExpandableSegments = Literal["on", "unsupported", "too old", "other allocator"]


class Holder(TypedDict):
    line: str
    bytes: int
    tensors: int


class Uncapped(TypedDict, total=False):
    peak_live_bytes: int  # of the whole job
    perfect_allocator_finishes: bool  # absent if the recording stops short of the job's end
    est_step_s: float
    est_total_s: float  # of a job that does not train


class OomRecord(TypedDict, total=False):
    verdict: Verdict
    requested_bytes: int
    live_bytes: int
    reserved_bytes: int
    cap_bytes: int  # what the allocator can have of the budget
    card_bytes: int  # and of the card
    total_bytes: int  # of the whole card
    others_bytes: int  # that other processes hold
    largest_free_bytes: int
    largest_free_owner: Literal["another stream", "a private pool"]  # if it is large enough, and closed to the request
    phase: str
    event: int  # the request's index in the trace
    requested_at: str  # a source line
    holders: list[Holder]  # largest first
    uncapped: Uncapped
    remarks: list[str]

    # Of an error message.
    cause: str  # in words, where they say more than the verdict's own
    obstacle: str  # a code for what stood in the way, if the message shows more than its verdict. It picks the cure
    backend: str  # whose message it is, unless that is PyTorch's or another program's on CUDA
    circumstance: str  # in words, what the program was doing
    survived: bool  # the log shows progress after it
    free_bytes: int  # on the card
    private_idle_bytes: int  # free blocks of private pools
    outside_bytes: int  # that this process holds outside the allocator
    expandable_segments: ExpandableSegments  # absent if they may be off, and can be turned on
    caveats: list[str]  # what the message leaves open. A conclusion makes them its `doubts`
    doubts: list[str]


def oom_record(fields: dict[str, Any]) -> OomRecord:
    """From fields in which None stands for what is not known."""
    return cast(OomRecord, {key: value for key, value in fields.items() if value is not None})
