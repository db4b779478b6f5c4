"""What a result says of levers. docs/guides/cures.md explains each field."""

from __future__ import annotations

from typing import Any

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
    keys: dict[str, Any]  # the job's own that it set, as a user writes them
    keys_in: str  # where the job's keys are: flags, overrides, or the name of a file
    section: str  # of that file, which has the Trainer's arguments
    starts_dropout: bool  # training mode also turned dropout on
    normalizes_batches: bool  # batch norm sees the smaller batch
    changes_the_step: bool  # the job did not use the smaller batch and the longer accumulation as they were meant
    without: list[str]  # liger-kernel's other kernels, which stay off
    upcasts: bool  # the job's loss takes its logits in float32
    ignore_index: int  # of the job's loss
    label_smoothing: float
    limits: dict[str, str]  # the max_memory that it gave


class Cure(TypedDict, total=False):
    """One run of a job that did not fit, with levers."""

    levers: str  # as the key takes them
    fits: bool
    peak_live_bytes: int
    est_step_s: float
    est_total_s: float  # in its place, for a job that does not train
    est_error: float
    allocator: str  # that it needs as well, if the trial's own is not enough
    fragments: bool  # its live bytes would fit, and no allocator that was tried managed
    changes_results: bool
    used: dict[str, LeverUse]
    steps: int  # after which the run was stopped, if it did not come to the job's end
    doubts: list[str]  # its others
    reason: str  # why it is not known whether it fits
