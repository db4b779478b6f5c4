"""What each block of a trace is for: parameters, gradients, optimizer state, KV, activations or something else.

A job that is watched labels its parameters, gradients and optimizer state exactly. The label is one more frame at the
end of the block's stack, so the file format needs no field for it. Other blocks are told by their stack and lifetime.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np

from .events import ACTIVATIONS, KINDS, KV, OTHER, PARAMETERS, STEP_PHASE
from .format import Frame, Trace

LABEL_FILE = "<kind>"

_UNDECIDED = -1
# "file:function" of a frame, and what it allocates. The innermost frame that matches decides.
_BY_FRAME = (
    (re.compile(r"/torch/(optim|distributed/fsdp|amp)/|/torch/nn/utils/clip_grad|/bitsandbytes/optim/"), OTHER),
    (re.compile(r"/runtime/\w*model\.py:(_on_device|_device_bytes|_load|unpack_weights)$"), PARAMETERS),
    (re.compile(r"/runtime/(holder\.py:device_bytes|adapter/model\.py:_load)$"), PARAMETERS),
    (re.compile(r"/vllm/v1/worker/.*:_?allocate_kv_cache\w*$"), KV),
    (re.compile(r"/vllm/model_executor/model_loader/"), PARAMETERS),
    (re.compile(r"/core_model_loading\.py:"), PARAMETERS),
    (re.compile(r"/torch/nn/modules/\w+\.py:(_apply|__init__)$|:(from_pretrained|from_config)$"), PARAMETERS),
    (re.compile(r"/runtime/kv_cache\.py:on_device$|/transformers/cache_utils\.py:"), KV),
    (re.compile(r":(forward|_call_impl|.*\(backward\))$|/runtime/\w+\.py:(prefill|append|decode|step)$"), ACTIVATIONS),
    (re.compile(r"/runtime/graph_decoder\.py:"), ACTIVATIONS),
)


def label_blocks(trace: Trace, index: int, kinds: Mapping[int, int]) -> None:
    """Labels the blocks that are live just before this event. `kinds` has an index into KINDS for each address."""
    events, live = trace.events, trace.live_indices(index)
    labelled: dict[tuple[int, int], int] = {}
    for event, address, site in zip(live, events["address"][live].tolist(), events["site"][live].tolist(), strict=True):
        kind = kinds.get(address)
        if kind is None or _label_of(trace.sites[site]) is not None:
            continue
        if (site, kind) not in labelled:
            labelled[site, kind] = len(trace.sites)
            trace.sites.append([*trace.sites[site], (LABEL_FILE, 0, KINDS[kind])])
        events["site"][event] = labelled[site, kind]


def _label_of(stack: list[Frame]) -> int | None:
    if stack and stack[-1][0] == LABEL_FILE and stack[-1][2] in KINDS:
        return KINDS.index(stack[-1][2])
    return None


def _guess_from(stack: list[Frame]) -> int:
    for file, _, function in stack:
        for pattern, kind in _BY_FRAME:
            if pattern.search(f"{file}:{function}"):
                return kind
    return _UNDECIDED


def step_ends(trace: Trace) -> list[int]:
    """The event at which each optimizer step was over."""
    return [start for start, name in trace.phases if name.startswith(f"{STEP_PHASE} ")]


def kinds_of_blocks(trace: Trace) -> np.ndarray:
    """For each event, an index into KINDS. Only those of ALLOC events mean anything."""
    labels = [_label_of(stack) for stack in trace.sites]
    guesses = np.array([_guess_from(stack) for stack in trace.sites], np.int8)
    if PARAMETERS in labels:  # so what was moved with them and has no label is a buffer, or a copy on its way
        guesses[guesses == PARAMETERS] = OTHER
    sites = trace.events["site"]
    kinds = guesses[sites]

    boundaries = step_ends(trace)
    steps_lived = np.searchsorted(boundaries, trace.ends, "right") - np.searchsorted(
        boundaries, np.arange(len(trace)), "right"
    )
    is_freed = trace.ends < len(trace)
    # An output lives into the next step, until its name is reused. Workspaces and buckets stay for good.
    kinds[(kinds == _UNDECIDED) & is_freed] = ACTIVATIONS
    kinds[(kinds == _UNDECIDED) | ((kinds == ACTIVATIONS) & (steps_lived > 1))] = OTHER

    exact = np.array([_UNDECIDED if label is None else label for label in labels], np.int8)[sites]
    return np.where(exact == _UNDECIDED, kinds, exact)


def peak_event(trace: Trace) -> int:
    """The event just before which the most is live."""
    return int(trace.live_bytes().argmax()) + 1 if len(trace) else 0


def bytes_by_kind(trace: Trace, index: int) -> dict[str, int]:
    """Of the blocks that are live just before this event."""
    live = trace.live_indices(index)
    kinds, sizes = kinds_of_blocks(trace)[live], trace.events["bytes"][live]
    return {name: int(sizes[kinds == kind].sum()) for kind, name in enumerate(KINDS)}


def kind_name(kind: str) -> str:
    """A result's kind, as people read it."""
    return "KV" if kind == "kv" else kind


def reported_kinds(trace: Trace, *, generates: bool) -> list[str]:
    """For each of KINDS, the kind of a result that counts it."""
    if generates and not any(trace.sites):  # as on the CPU, where nothing tells weights from activations
        return ["other"] * len(KINDS)
    if generates:
        return [{"parameters": "weights", "kv": "kv"}.get(kind, "activations") for kind in KINDS]
    return ["activations" if kind == "kv" else kind for kind in KINDS]
