"""Runs other people's code on the virtual GPU, and lists what makes the result inexact or doubtful."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from ...devices.virtual import VirtualGPU
from ...trials.records.result import Result, add_doubt
from ..compiling.compilers import adapt_compilers
from ..patches.stand_ins import recurrent_layers_without_cudnn
from ..patches.thread_modes import following_threads
from ..values.guesses import Guesses
from ..values.host_values import HostValues
from ..values.source_lines import shortened
from . import value_doubts
from .cycles import CycleWatch

_WORKSPACES = {"cuDNN": ("convolution", "cudnn"), "cuFFT": ("_fft_",), "cuSOLVER": ("linalg_",)}
_ATTENTION_BACKWARD = "aten::_scaled_dot_product_cudnn_attention_backward"
_FLASH_OR_EFFICIENT = {"aten::_scaled_dot_product_flash_attention", "aten::_scaled_dot_product_efficient_attention"}
_NO_WORKSPACE = ("aten::linalg_vector_norm", "aten::linalg_cross", "aten::_scaled_dot_product_cudnn_attention")
_LINES_SHOWN = 4


def _lines(counts: Counter[str]) -> str:
    shown = [f"{shortened(line)} ({count}x)" for line, count in counts.most_common(_LINES_SHOWN)]
    return ", ".join(shown) + (f" and {len(counts) - len(shown)} more" if len(counts) > len(shown) else "")


def _findings(values: HostValues) -> Iterator[str]:
    if values.read_backs:
        yield f"values that nobody computed were read back as placeholders at {_lines(values.read_backs)}"
    if values.guessed_shapes:
        yield f"a tensor's size depends on values that nobody computed, at {_lines(values.guessed_shapes)}"
    if values.rules.spreads:
        yield "indices that nobody computed (top-k, argmax, sort, sampling) were spread evenly, and any routing too"
    if refused := values.store.refused:
        yield f"host values reached their cap on RAM, so {refused} small tensors got placeholders"
    if _ATTENTION_BACKWARD in values.operators:
        yield "cuDNN attention's backward pass may take more workspace than the float32 gradient that was counted"
    others = values.operators.difference(_NO_WORKSPACE, [_ATTENTION_BACKWARD])
    for library, marks in _WORKSPACES.items():
        if any(mark in name for mark in marks for name in others):
            yield f"{library}'s workspaces are unknown, and counted as 0 bytes"


def _job_is_failing() -> bool:
    return (sys.exception() or getattr(sys, "last_value", None)) is not None  # Python keeps an uncaught error there


@contextmanager
def watching(
    gpu: VirtualGPU,
    result: Result,
    *,
    shapes_only: bool,
    live_bytes: Callable[[], int] = int,
    peak_bytes: Callable[[], int] = int,
    left_alone: list[str] | None = None,
) -> Iterator[None]:
    """Adds `inexact`, and any `doubts`, to the result, however the work ends.

    With real numbers, enter `RealNumbers` first, so that the job's threads run under it too. `live_bytes` and
    `peak_bytes` give the allocator's figures. The first is called from inside Python's cycle collector.
    """
    found = result.setdefault("inexact", [])

    def note(text: str) -> None:
        if text not in found:
            found.append(text)

    # These cards prefer cuDNN's attention. It allocates what PyTorch's own does, but we cannot see all its workspace.
    prefers_cudnn = gpu.device.capability[0] in (9, 10)
    if prefers_cudnn:
        torch.backends.cuda.enable_cudnn_sdp(False)
    adapt_compilers(gpu, shapes_only=shapes_only, note=note)
    values, cycles = HostValues(), CycleWatch(live_bytes)
    values.guesses = Guesses(peak_bytes)
    if left_alone is not None:
        values.guesses.answer_from_other_side(left_alone)
    try:
        with ExitStack() as stack:
            stack.enter_context(recurrent_layers_without_cudnn(note))
            stack.enter_context(cycles.watching())
            if shapes_only:
                stack.enter_context(values)
            stack.enter_context(following_threads())
            yield
    finally:
        found += _findings(values)
        if uses := values.guesses.uses:
            result["guesses"] = [{"line": line, "kind": kind, "peak_live_bytes": peak} for line, kind, peak in uses]
        if prefers_cudnn and _FLASH_OR_EFFICIENT & values.operators:
            note("PyTorch's own attention kernels stood in for cuDNN's, which this card prefers")
        if calls := gpu.counters.unknown_calls:
            note(f"{calls} CUDA calls are not supported and failed; trial.log names them")
        peak = peak_bytes()
        doubts = value_doubts.of_guesses(values, peak) + value_doubts.of_cycles(cycles.freed_bytes, peak)
        if not _job_is_failing():
            doubts += value_doubts.of_convolutions(values.operators, result)
        for code, sentence in doubts:
            add_doubt(result, code, sentence)
