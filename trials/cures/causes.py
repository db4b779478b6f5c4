"""Names the habit that holds a peak, where the trace shows one, and what to do about it."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...devices.units import format_bytes
from ...traces.diagnose import source_frames, source_line
from ...traces.events import ACTIVATIONS, EVALUATION_PHASE, GRADIENTS, OTHER
from ...traces.format import Kind, Trace
from ...traces.kinds import kinds_of_blocks, peak_event

_SHARE_THAT_MATTERS = 0.15  # of the peak
_LOGITS_STEPS = 4  # from the last layer to the loss: its output, a slice, a cast and a scale
_A_PILE = 6  # tensors of one line, or times that its tensor has grown

# Patterns for "file:function" of a frame. probe/training/signs.py makes the first five.
_WITH_GRAPH = r"/signs\.py:with_graph$|/_aot_autograd/runtime_wrappers\.py:forward$"
_MATH_ATTENTION = r"/signs\.py:math_attention$"
_FIRST_CAST = r"/signs\.py:first_cast$"
_UNCACHED_CAST = r"/signs\.py:uncached_cast$"
_CAST_AGAIN = r"/signs\.py:(uncached|repeated)_cast$"
_LOSS = r"/torch/nn/functional\.py:(cross_entropy|log_softmax)$"
_LINEAR = r"/torch/nn/modules/linear\.py:forward$"
_VMAP = r"/torch/_functorch/vmap\.py:_flat_vmap$"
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

    @cached_property
    def _lines(self) -> list[tuple[tuple[str, int], ...]]:
        """Of each site. The backward pass has those of the forward pass."""
        return [tuple(frame[:2] for frame in source_frames(stack)[:1]) for stack in self.trace.sites]

    def on_lines_of(self, sites: np.ndarray) -> np.ndarray:
        lines = {self._lines[site] for site in np.flatnonzero(sites)} - {()}
        return np.array([line in lines for line in self._lines])[self.sites]

    @cached_property
    def logits(self) -> np.ndarray:
        """What a loss makes, and before it the blocks of about its size, back to the last layer's output."""
        events, in_loss = self.trace.events[: self.index], self.sites_in(_LOSS)
        allocations = np.flatnonzero(events["kind"] == Kind.ALLOC)
        sizes, sites = events["bytes"][allocations], events["site"][allocations]
        loss_bytes = int(sizes[in_loss[sites]].max(initial=0))
        is_alike = (sizes > 0.4 * loss_bytes) & (sizes < 2.2 * loss_bytes)  # in 16 bits, or in 32
        alike, sites, in_linear = allocations[is_alike], sites[is_alike], self.sites_in(_LINEAR)
        found, on_the_way = [], in_loss.copy()
        for end in np.flatnonzero(in_loss[sites][1:] & ~in_loss[sites][:-1])[-_A_PILE:] + 1:
            start = max(end - _LOGITS_STEPS, 0)
            head = start + int(np.flatnonzero(in_linear[sites[start:end]]).max(initial=end - start - 1))
            found += alike[head:end].tolist()
            on_the_way[sites[head + 1 : end]] = True
        in_backward = self.made_in(_BACKWARD) & self.on_lines_of(on_the_way)
        is_logits = np.isin(self.events, found) | in_loss[self.sites] | in_backward
        return self.is_loose & is_logits & np.isin(self.events, alike)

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

    def most_bytes_from(self, sites: np.ndarray) -> int:
        """That their blocks hold at any one moment of the trace."""
        events, change = self.trace.events, np.zeros(len(self.trace) + 1, np.int64)
        made = np.flatnonzero((events["kind"] == Kind.ALLOC) & sites[events["site"]])
        change[made] = events["bytes"][made]
        np.subtract.at(change, np.minimum(self.trace.ends[made], len(self.trace)), change[made])
        return int(change.cumsum().max())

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
    if not peak.sites_in(_BACKWARD).any():
        return Cause(
            size,
            f"The job runs no backward pass, and yet autograd keeps {format_bytes(size)} for one, most of it from "
            f"{peak.line_of(blocks)}. Run inference under torch.no_grad(): model.eval() does not turn autograd off",
        )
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
    blocks = peak.is_loose & peak.on_lines_of(marked)
    size = peak.bytes_of(blocks)
    return Cause(
        size,
        f"Attention at {peak.line_of(blocks)} fell back to the math kernel, which builds all the scores: "
        f"{format_bytes(size)}. Give it 4-dimensional inputs in 16 bits, and heads of a size that 8 divides. Under "
        "torch.nn.attention.sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION) PyTorch says why it cannot use that kernel",
        yields_to_levers=True,
    )


def _whole_logits(peak: _Peak) -> Cause:
    size = peak.bytes_of(peak.logits)
    return Cause(
        size,
        f"The whole logits, a score for each class at each position, take {format_bytes(size)} with their copies and "
        f"gradients, at {peak.line_of(peak.logits)}. A fused or chunked loss never makes them all at once",
        yields_to_levers=True,
    )


def _repeated_casts(peak: _Peak) -> Cause:
    again = peak.made_in(_CAST_AGAIN)
    advice = "Enter autocast once, around all the calls. It caches no frozen weight, so keep those in 16 bits"
    if peak.bytes_of(peak.made_in(_UNCACHED_CAST)) > peak.bytes_of(again) / 2:
        advice = "Give torch.autocast cache_enabled=True, and it casts each weight once"
    size = peak.most_bytes_from(peak.sites_in(f"{_FIRST_CAST}|{_CAST_AGAIN}"))
    return Cause(
        peak.bytes_of(again),
        f"Repeated casts of the same weights take up to {format_bytes(size)}, at {peak.line_of(again)}: each "
        f"call keeps its own 16-bit copy for the backward pass. {advice}",
    )


def _whole_vmap(peak: _Peak) -> Cause:
    blocks = peak.is_loose & peak.on_lines_of(peak.sites_in(_VMAP))
    size = peak.bytes_of(blocks)
    return Cause(
        size,
        f"vmap works on all its inputs at once, and holds {format_bytes(size)} for them, most of it from "
        f"{peak.line_of(blocks)}. Give vmap a chunk_size, or a smaller one: this memory falls in proportion",
    )


def _idle_checkpointing(peak: _Peak, model: str) -> Cause:
    in_checkpoint = peak.made_in(r"/torch/utils/checkpoint\.py:")
    blocks = peak.is_loose & peak.made_in(r"/modeling_\w+\.py:forward$") & ~in_checkpoint & ~peak.logits
    size = peak.bytes_of(blocks & ~peak.is_outside_training)
    return Cause(
        size,
        f"Checkpointing is on but idle, because the {model} is in eval mode, so it keeps {format_bytes(size)} of "
        "activations. Call model.train()",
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
    _whole_logits,
    _repeated_casts,
    _whole_vmap,
    _loaded_checkpoint,
    _gathered_checkpoint,
)


def logits_bytes(trace: Trace) -> int:
    """At its peak."""
    peak = _Peak(trace)
    return peak.bytes_of(peak.logits)


def vae_bytes(trace: Trace) -> int:
    """At its peak."""
    peak = _Peak(trace)
    return peak.bytes_of(peak.is_loose & peak.made_in(r"/diffusers/models/autoencoders/"))


def causes_in(trace: Trace, idle_model: str | None = None) -> list[Cause]:
    """Those that hold a good share of its peak, largest first. `idle_model` has checkpointing on, in eval mode."""
    if not trace.peak_live_bytes:
        return []
    peak, least_bytes = _Peak(trace), _SHARE_THAT_MATTERS * trace.peak_live_bytes
    causes = [cause for find in _FINDERS if (cause := find(peak)) and cause.bytes >= least_bytes]
    if idle_model and (idle := _idle_checkpointing(peak, idle_model)).bytes >= least_bytes:
        causes.append(idle)
    if not causes and (plain := _evaluations_batch(peak)) and plain.bytes >= least_bytes:
        return [plain]
    return sorted(causes, key=lambda cause: -cause.bytes)
