"""Speed on a real GPU or the CPU: warm-up, then repeats with nothing else recorded, prefill and decode apart."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

from ...allocators.core import core
from ...allocators.planned import Planned
from ..findings.libraries import TimingStopped
from ..records.result import Figures, figures_of
from ..records.spec import Generation
from ..worker.session import Session

Pass = Callable[[Callable[[], None]], list[int]]  # generates; calls its argument once the prefill has been issued


def place_in_plan(session: Session) -> int:
    """How many requests the planned allocator has served; 0 under any other. Ask just before the first pass."""
    return core().planned_hits() + core().planned_misses() if isinstance(session.allocator, Planned) else 0


def measure_speed(
    session: Session, generation: Generation, tokens: int, generate: Pass, first_request: int = 0
) -> Figures:
    """The pass that the caller has already made counts as the first warm-up.

    `first_request` is what `place_in_plan` gave before that pass.
    """
    if session.device.kind == "virtual" or not generation.repeats:
        return {}
    import torch

    rates: dict[str, list[float]] = {"prefill": [], "decode": []}
    passes = generation.warmup - 1 + generation.repeats
    for index in range(passes):
        session.report("timing", index / passes)
        if isinstance(session.allocator, Planned):
            torch._C._cuda_clearCublasWorkspaces()  # the plan expects a pass to ask for them
            core().planned_rewind(first_request)
        start = _now(session)
        prefill_ends: list[float] = []
        try:
            token_ids = generate(lambda ends=prefill_ends: ends.append(_now(session)))
        except torch.OutOfMemoryError:
            session.findings.append(TimingStopped(index + 2))
            session.allocator = None  # its last failure is not the measured pass's, and must raise no doubt
            break
        (middle,), end = prefill_ends, _now(session)
        steps = len(token_ids) - 1  # the prefill gives the first token
        if index >= generation.warmup - 1:
            rates["prefill"].append(tokens / (middle - start))
            if steps:
                rates["decode"].append(steps / (end - middle))
    return _speed_fields(generation.warmup, rates) if rates["prefill"] else {}


def _speed_fields(warmup: int, rates: dict[str, list[float]]) -> Figures:
    fields: dict[str, Any] = {"timing": {"warmup": warmup, "repeats": len(rates["prefill"])}}
    for phase, samples in rates.items():
        if samples:
            median = fields[f"{phase}_tokens_per_s"] = statistics.median(samples)
            fields[f"{phase}_spread"] = (max(samples) - min(samples)) / median if len(samples) > 1 else None
            fields["timing"][f"{phase}_tokens_per_s"] = samples
    return figures_of(fields)


def _now(session: Session) -> float:
    session.synchronize()
    return time.perf_counter()
