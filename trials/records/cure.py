"""What a result says of levers. docs/cures.md explains each field."""

from __future__ import annotations

from typing_extensions import TypedDict  # pydantic takes no other before Python 3.12


class LeverUse(TypedDict, total=False):
    """What one lever found in a job."""

    changed: bool
    how: str  # a code for what it did, or for why it did nothing
    name: str  # of the class that it changed or left alone
    count: int  # of blocks
    trainer: bool  # transformers' Trainer runs the job, and has an argument for this change


class Cure(TypedDict, total=False):
    """One run of a job that did not fit, with levers."""

    levers: str  # as the key takes them
    fits: bool
    peak_live_bytes: int
    est_step_s: float
    allocator: str  # that it needs as well, if the trial's own is not enough
    changes_results: bool
    used: dict[str, LeverUse]
    doubts: list[str]  # that the job does not have without the levers
    reason: str  # why the run did not come to its end
