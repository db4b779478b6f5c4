"""Replays a trace through an allocator, in a worker of its own."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ...allocators import load_backend
from ..records.spec import AllocatorSpec
from ..run import Purpose, Run
from ..workloads.snapshot import SnapshotOptions
from .context import Context, Steps
from .measure import measure


def replay(
    context: Context,
    trace: Path,
    allocator: AllocatorSpec,
    folder: Path,
    cap_bytes: int | None = None,
    purpose: Purpose = Purpose.REPLAY,
) -> Steps[Run]:
    """The run has the least cap, and its ending says whether the trace fits in `cap_bytes`."""
    spec = replace(
        context.spec.aside(),
        device=context.spec.device.unlimited(),
        allocator=allocator,
        budget_bytes=cap_bytes,
        workload="snapshot",
        options=SnapshotOptions(str(trace)),
        generation=None,
    )
    inner = context.of(spec, folder)
    inner.clear_folder()
    context.progress.replayed_under_torch |= load_backend(allocator.backend).needs_torch
    return (yield from measure(inner, purpose))
