"""Replays a trace through an allocator, in a worker of its own."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ..records.options import SnapshotOptions
from ..records.result import Result
from ..records.spec import AllocatorSpec
from .context import Context, Steps
from .measure import measure


def replay(
    context: Context, trace: Path, allocator: AllocatorSpec, folder: Path, cap_bytes: int | None = None
) -> Steps[Result]:
    """The result has the least budget, and its status says whether the trace fits in `cap_bytes`."""
    spec = replace(
        context.spec,
        device=context.spec.device.unlimited(),
        allocator=allocator,
        budget_bytes=cap_bytes,
        workload="snapshot",
        options=SnapshotOptions(str(trace)),
        generation=None,
        trace=False,
        notes=[],
        measured=False,
    )
    inner = replace(context, spec=spec, folder=folder)
    inner.deadline = context.deadline
    inner.clear_folder()
    context.phase = f"replay under {allocator.name}"
    result = yield from measure(inner)
    context.hear_from(inner)
    return result
