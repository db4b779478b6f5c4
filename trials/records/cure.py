"""What a result says of levers. docs/guides/cures.md explains each field."""

from __future__ import annotations

from typing_extensions import TypedDict  # pydantic takes no other before Python 3.12


class LeverUse(TypedDict, total=False):
    """What one lever found in a job."""

    changed: bool
    how: str  # a code for what it did, or for why it did nothing
    name: str  # of the class or method that it changed, or left alone
    module: str  # from which that class can be imported
    model: str  # the class of the model
    count: int  # of blocks
    paths: list[str]  # within the model, of the parts that it changed
    was_evaluating: bool  # the model had to be put in training mode
    updates_statistics: bool  # blocks that run twice also update their buffers or counters twice
    draws_again: bool  # and draw other random numbers the second time
    host_bytes: int  # the most that it kept in pinned memory
    trainer: bool  # transformers' Trainer runs the job, and has an argument for this change


class Cure(TypedDict, total=False):
    """One run of a job that did not fit, with levers."""

    levers: str  # as the key takes them
    fits: bool
    peak_live_bytes: int
    est_step_s: float
    allocator: str  # that it needs as well, if the trial's own is not enough
    fragments: bool  # its live bytes would fit, and no allocator that was tried managed
    changes_results: bool
    used: dict[str, LeverUse]
    steps: int  # after which the run was stopped, if it did not come to the job's end
    doubts: list[str]  # its others
    reason: str  # why it is not known whether it fits
