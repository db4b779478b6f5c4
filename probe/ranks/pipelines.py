"""`torch.distributed.pipelining`, whose stages settle their shapes together. Here each hears only earlier ones."""

from __future__ import annotations

import sys
from typing import Any

import torch

from ...devices.on_import import on_import
from ...devices.patching import Original, patch, wrap
from ...devices.torch_names import exists

MODULE = "torch.distributed.pipelining.stage"
_STAGE = f"{MODULE}:PipelineStage"


def adapt_pipelines() -> None:
    on_import(MODULE, _adapt)


def _adapt() -> None:
    _adapt_vote()
    if exists(f"{_STAGE}._recv_meta"):
        _adapt_both_directions()
    else:
        _adapt_forward_only()


def _adapt_forward_only() -> None:
    last_outputs = []

    @wrap(f"{_STAGE}._shape_inference")
    def infer_without_later_ranks(infer: Original, stage: Any, args: Any, kwargs: Any = None) -> Any:
        ranks, before = stage.stage_index_to_group_rank, stage.stage_index - 1
        if not stage.is_first and ranks[before] > stage.group_rank and last_outputs:
            # The schedule has come round again. A stage is handed its shapes if the one before is on its own rank.
            stage.stage_index_to_group_rank, args = ranks | {before: stage.group_rank}, tuple(last_outputs)
        passed_on = infer(stage, args, kwargs)
        stage.stage_index_to_group_rank = ranks
        last_outputs[:] = stage.get_outputs_meta()
        return passed_on


def _adapt_vote() -> None:
    """Stages pass a vote along on whether shapes must be inferred. From torch 2.15 it is a plain collective."""
    stages: Any = sys.modules[MODULE]

    def vote_alone(stage: Any, has_backward: bool, *_: Any, **__: Any) -> Any:
        stage.alloclab_is_static = not stages.InferenceMode.needs_dynamic(stage._user_meta, has_backward)
        return hear_own_vote(stage)

    def hear_own_vote(stage: Any, *_: Any, **__: Any) -> Any:
        return torch.tensor([stage.alloclab_is_static], dtype=torch.int32, device=stage.device)

    patch(f"{_STAGE}._warmup_forward_vote", vote_alone)
    patch(f"{_STAGE}._warmup_backward_result", hear_own_vote)


def _adapt_both_directions() -> None:
    last_sent = []
    stages: Any = sys.modules[MODULE]

    @wrap(f"{_STAGE}._recv_meta")
    def receive_from_earlier(receive: Original, stage: Any, src_stage: int) -> Any:
        if src_stage > stage.stage_index:
            return stages._StageBackwardMeta(stages._derive_grad_metas(stage._stage_meta.outputs))
        if stage._resolve_peer_global_rank(src_stage) > torch.distributed.get_rank():
            # An interleaved schedule comes round to this rank again, and stages pass on what they were given.
            return stages._StageForwardMeta(last_sent[-1].forward_metas)
        return receive(stage, src_stage)

    @wrap(f"{_STAGE}._send_meta")
    def remember_then_send(send: Original, stage: Any, meta: Any, dst_stage: int) -> None:
        if dst_stage > stage.stage_index:
            last_sent[:] = [meta]
        if stage._resolve_peer_global_rank(dst_stage) > torch.distributed.get_rank() and dst_stage > stage.stage_index:
            send(stage, meta, dst_stage)
