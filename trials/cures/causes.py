"""Names the habit that holds a peak, where the trace shows one, and what to do about it."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...devices.units import format_bytes
from ...traces.diagnose import source_frames, source_line
from ...traces.events import ACTIVATIONS, EVALUATION_PHASE, GRADIENTS, OTHER
from ...traces.format import Kind, Trace
from ...traces.kinds import kinds_of_blocks, peak_event

_SHARE_THAT_MATTERS = 0.15  # of the peak
_A_PILE = 6  # tensors of one line, or times that its tensor has grown

# Patterns for "file:function" of a frame. probe/training/signs.py makes the first two.
_WITH_GRAPH = r"/signs\.py:with_graph$|/_aot_autograd/runtime_wrappers\.py:forward$"
_MATH_ATTENTION = r"/signs\.py:math_attention$"
_BACKWARD = r"\(backward\)$"
_MODULE = r"/torch/nn/modules/module\.py:_call_impl$"
_RECOMPUTING = r"/torch/utils/checkpoint\.py:(recompute_fn|backward)$"
_FSDP = r"/torch/distributed/(_composable/)?fsdp/"
_SHARDING = rf"{_FSDP}.*:(foreach_reduce|_reduce_grad)$"
_LOADING = r"/torch/serialization\.py:load$|/safetensors/torch\.py:load(_file)?$"
_GATHERING = (
    rf"{_FSDP}.*:_full_(pre|post)_state_dict_hook$|{_FSDP}.*:(full_)?optim_state_dict$"
    r"|/torch/distributed/(_state_dict_utils\.py:_gather_state_dict|(_)?tensor/_?api\.py:full_tensor)$"
)
_TRAINERS_EVALUATION = r"/transformers/trainer\.py:evaluation_loop$"


@dataclass(frozen=True)
class Cause:
    bytes: int
    words: str
    yields_to_levers: bool = False  # the memory is one forward pass's activations


class _Peak:
    """The blocks that are live at a trace's peak. Each array has one entry for each."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.index = trace, peak_event(trace)
        allocations = trace.where(Kind.ALLOC)
        self.events = allocations[(allocations < self.index) & (trace.ends[allocations] >= self.index)]
        self.sites, self.sizes = trace.events["site"][self.events], trace.events["bytes"][self.events]
        self.kinds = kinds_of_blocks(trace)[self.events]
        self.is_loose = np.isin(self.kinds, (ACTIVATIONS, OTHER))  # no part of the model or its optimizer
        self._frames = ["\n".join(f"{file}:{function}" for file, _, function in stack) for stack in trace.sites]

    def sites_in(self, pattern: str) -> np.ndarray:
        """For each site of the trace, whether it has such a frame."""
        search = re.compile(pattern, re.MULTILINE).search
        return np.array([search(frames) is not None for frames in self._frames])

    def made_in(self, pattern: str) -> np.ndarray:
        return self.sites_in(pattern)[self.sites]

    def lives_through(self, sites: np.ndarray) -> np.ndarray:
        """Whether one of these sites allocates in the block's lifetime."""
        events = self.trace.events
        moments = np.flatnonzero((events["kind"] == Kind.ALLOC) & sites[events["site"]])
        return np.searchsorted(moments, self.trace.ends[self.events]) > np.searchsorted(moments, self.events, "right")

    @property
    def forward_sites(self) -> np.ndarray:
        return self.sites_in(_MODULE) & ~self.sites_in(f"{_BACKWARD}|{_RECOMPUTING}")

    @property
    def is_outside_training(self) -> np.ndarray:
        in_backward = f"{_BACKWARD}|{_RECOMPUTING}"
        return self.is_loose & ~self.made_in(in_backward) & ~self.lives_through(self.sites_in(in_backward))

    def bytes_of(self, blocks: np.ndarray) -> int:
        return int(self.sizes[blocks].sum())

    def largest_site(self, blocks: np.ndarray) -> int:
        return int(np.bincount(self.sites, self.sizes * blocks.astype(float)).argmax())

    def line_of(self, blocks: np.ndarray) -> str:
        return source_line(self.trace.sites[self.largest_site(blocks)])


def _unsynced_gradients(peak: _Peak) -> Cause | None:
    if not peak.sites_in(_FSDP).any():
        return None
    whole = (peak.kinds == GRADIENTS) & ~peak.made_in(_SHARDING)
    size = peak.bytes_of(whole & peak.lives_through(peak.forward_sites))
    return Cause(
        size,
        f"FSDP keeps {format_bytes(size)} of unsharded gradients between micro-batches that it does not sync. Sync "
        "each micro-batch: drop no_sync() or set_requires_gradient_sync(False), or under Trainer pass "
        'accelerator_config={"gradient_accumulation_kwargs": {"sync_each_batch": True}}',
    )


def _kept_graph(peak: _Peak) -> Cause:
    blocks = peak.is_outside_training & peak.made_in(_WITH_GRAPH)
    size = peak.bytes_of(blocks)
    return Cause(
        size,
        f"Forward passes that no backward pass follows keep {format_bytes(size)} for their graph, most of it from "
        f"{peak.line_of(blocks)}. Evaluate under torch.no_grad(), and keep loss.item() in place of the loss",
    )


def _trainers_logits(peak: _Peak) -> Cause | None:
    """Trainer joins them outside any module, and one batch's alone are no pile."""
    blocks = peak.is_loose & peak.made_in(_TRAINERS_EVALUATION) & ~peak.made_in(_MODULE)
    if not (blocks & peak.made_in(r"/trainer_pt_utils\.py:")).any():
        return None
    size = peak.bytes_of(blocks)
    return Cause(
        size,
        f"Trainer's evaluation piles up {format_bytes(size)} of logits on the card. Reduce them with "
        "preprocess_logits_for_metrics, or move them to the host with eval_accumulation_steps=1",
    )


def _piled_outputs(peak: _Peak) -> Cause | None:
    """One line holds many tensors, or joins them into one that grows, while forward passes go by."""
    trace, made_a_graph = peak.trace, peak.made_in(f"{_WITH_GRAPH}|{_TRAINERS_EVALUATION}|{_LOADING}|{_GATHERING}")
    candidates = peak.is_outside_training & ~made_a_graph
    if not candidates.any():
        return None
    site = peak.largest_site(candidates)
    blocks = candidates & (peak.sites == site)
    before = trace.events[: peak.index]
    is_large = before["bytes"] >= peak.sizes[blocks].max() // 4  # the same line may also make each batch's input
    requests = np.flatnonzero((before["kind"] == Kind.ALLOC) & (before["site"] == site) & is_large)[-_A_PILE:]
    grows = (np.diff(trace.events["bytes"][requests].astype(np.int64)) > 0).all()
    if len(requests) < _A_PILE or not (grows or blocks.sum() >= _A_PILE):
        return None
    if not peak.forward_sites[trace.events["site"][requests[0] + 1 : requests[-1]]].any():
        return None
    if (size := peak.bytes_of(blocks)) < _kept_graph(peak).bytes:  # which holds its inputs too
        return None
    return Cause(
        size,
        f"Outputs pile up on the card: {format_bytes(size)} from {peak.line_of(blocks)}. Move each batch's to the "
        "host with .cpu(), or reduce it, before it is kept",
    )


def _math_attention(peak: _Peak) -> Cause | None:
    """All that its lines hold counts, in the backward pass too."""
    if not (marked := peak.sites_in(_MATH_ATTENTION)).any():
        return None
    lines = [tuple(frame[:2] for frame in source_frames(stack)[:1]) for stack in peak.trace.sites]
    attending = {line for line, is_marked in zip(lines, marked, strict=True) if is_marked}
    blocks = peak.is_loose & np.array([line in attending for line in lines])[peak.sites]
    size = peak.bytes_of(blocks)
    return Cause(
        size,
        f"Attention at {peak.line_of(blocks)} fell back to the math kernel, which builds all the scores: "
        f"{format_bytes(size)}. Give it 4-dimensional inputs in 16 bits, and heads of a size that 8 divides. Under "
        "torch.nn.attention.sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION) PyTorch says why it cannot use that kernel",
        yields_to_levers=True,
    )


def _loaded_checkpoint(peak: _Peak) -> Cause:
    blocks = peak.is_loose & peak.made_in(_LOADING)
    size = peak.bytes_of(blocks)
    return Cause(
        size,
        f"A checkpoint was loaded onto the card at {peak.line_of(blocks)}, and its {format_bytes(size)} stays beside "
        'the model. Load it on the host, with map_location="cpu", and delete it after load_state_dict',
    )


def _gathered_checkpoint(peak: _Peak) -> Cause:
    size = peak.bytes_of(peak.made_in(_GATHERING))
    return Cause(
        size,
        f"A full state dict of {format_bytes(size)} was gathered on the card. Gather it on the host, with "
        "FullStateDictConfig(offload_to_cpu=True, rank0_only=True) or StateDictOptions(full_state_dict=True, "
        "cpu_offload=True), or save shards",
    )


def _evaluations_batch(peak: _Peak) -> Cause | None:
    if peak.trace.phase_at(peak.index - 1) != EVALUATION_PHASE:
        return None
    size = peak.bytes_of(peak.is_outside_training & peak.made_in(_MODULE))
    return Cause(
        size,
        f"One batch of the evaluation takes {format_bytes(size)}. Evaluate in smaller batches, which leaves training "
        "as it is: under Trainer, lower per_device_eval_batch_size",
        yields_to_levers=True,
    )


_FINDERS: tuple[Callable[[_Peak], Cause | None], ...] = (
    _unsynced_gradients,
    _kept_graph,
    _trainers_logits,
    _piled_outputs,
    _math_attention,
    _loaded_checkpoint,
    _gathered_checkpoint,
)


def causes_in(trace: Trace) -> list[Cause]:
    """Those that hold a good share of its peak, largest first."""
    if not trace.peak_live_bytes:
        return []
    peak, least_bytes = _Peak(trace), _SHARE_THAT_MATTERS * trace.peak_live_bytes
    causes = [cause for find in _FINDERS if (cause := find(peak)) and cause.bytes >= least_bytes]
    if not causes and (plain := _evaluations_batch(peak)) and plain.bytes >= least_bytes:
        return [plain]
    return sorted(causes, key=lambda cause: -cause.bytes)
