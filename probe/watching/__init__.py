"""Runs other people's code on the virtual GPU, and records what makes the result inexact or doubtful."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ...allocators import Stats
from ...devices.virtual import VirtualGPU
from ..capture import Capture
from ..compiling.compilers import adapt_compilers
from ..settings import Settings
from ..values.guesses import Guesses
from ..values.host_values import HostValues
from ..values.source_lines import shortened
from . import fft_plans
from .cycles import CycleWatch
from .stand_ins import stand_in_for_cudnn
from .thread_modes import follow_threads
from .workspaces import Workspaces


@contextmanager
def watching(gpu: VirtualGPU, settings: Settings, capture: Capture, stats: Callable[[], Stats]) -> Iterator[None]:
    """Adds its findings to the capture, however the work ends.

    With real numbers, enter `RealNumbers` first, so that the job's threads run under it too. `stats` gives the
    allocator's figures, and is also called from inside Python's cycle collector.
    """
    adapt_compilers(gpu, settings, capture.found)
    values, cycles = HostValues(), CycleWatch(lambda: stats().live_bytes)
    values.guesses = Guesses(lambda: stats().peak_live_bytes)
    values.rules.routes_unevenly = settings.uneven_routing
    if settings.other_side_but is not None or settings.answered_otherwise:
        values.guesses.answer_from_other_side(settings.other_side_but, settings.answered_otherwise)
    plans = fft_plans.FftPlans()
    for name in fft_plans.OPERATORS:
        values.before[name].append(plans.observe)
    workspaces = Workspaces()
    workspaces.watch(values)
    try:
        with ExitStack() as stack:
            stand_in_for_cudnn(capture.found, workspaces, until=stack)
            cycles.watch(until=stack)
            if not settings.real_numbers:
                stack.enter_context(values)
            follow_threads(until=stack)
            yield
    finally:
        _record_values(values, capture)
        if plans.most_kept:
            capture.found("fft_plans", plans=plans.most_kept, size_bytes=plans.most_bytes())
        if workspaces.most_bytes:
            capture.found("workspace", operator=workspaces.operator, size_bytes=workspaces.most_bytes)
        if cycles.freed_bytes:
            capture.found("cycles", lines=_by_line(cycles.freed_bytes))
        if calls := gpu.counters.unknown_calls:
            capture.found("unknown_calls", calls=calls)
        operators = sorted(values.operators)
        uses_cudnn = any("conv" in name or "cudnn" in name for name in operators)  # asking would load it
        capture.found("operators", names=operators, cudnn_answers=uses_cudnn and gpu.knows_cudnn_workspaces())


def _by_line(counts: Counter[Any]) -> list[tuple[str, int]]:
    """Largest first."""
    return [(shortened(line), count) for line, count in counts.most_common()]


def _record_values(values: HostValues, capture: Capture) -> None:
    counted = {
        "read_backs": values.read_backs,
        "guessed_shapes": values.guessed_shapes,
        "bytes_at_stake": values.bytes_at_stake,
        "masks_at_worst": values.masks_at_worst,
        "sized_by_kernels": values.sized_by_kernels,
        "lost_routing": values.lost_routing,
    }
    for code, counts in counted.items():
        if counts:
            capture.found(code, lines=_by_line(counts))
    if values.rules.spreads:
        capture.found("spread_indices")
    if values.store.refused:
        capture.found("values_capped", tensors=values.store.refused)
    capture.last_guess = str(values.guesses.last_guess or "")
    capture.last_read_by_library = str(values.guesses.last_read_by_library or "")
    capture.guesses = list(values.guesses.uses)
