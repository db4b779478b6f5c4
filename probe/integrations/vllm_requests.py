"""A request to vLLM runs until its first token, which is repeated for as long as its answer may be.

vLLM sizes its cache after it has run its largest batch, so further tokens take no more memory.
"""

from __future__ import annotations

import copy
from typing import Any

import torch

from ...devices.on_import import on_import
from ...devices.patching import Original, wrap
from ..hooks import Hooks
from .parts import Parts

RELEASES = ("vllm 0.36.0",)

_TOKEN = 1000  # an ordinary one in most vocabularies
_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"


def install(parts: Parts) -> None:
    if parts.shapes_only:
        on_import("vllm.envs", _stop_at_first_token)
        on_import("vllm.envs", lambda: _fill_answers(parts.hooks))


def _stop_at_first_token() -> None:
    """In the engine. Its kernels count which requests have a token to give, and here they compute nothing."""

    @wrap("vllm.v1.engine.core:EngineCore.preprocess_add_request", lazily=True)
    def ask_for_one(preprocess: Original, engine: Any, request: Any) -> Any:
        if request.sampling_params:
            asked = request.sampling_params = copy.copy(request.sampling_params)
            asked.max_tokens, asked.min_tokens, asked.structured_outputs = 1, 0, None
        return preprocess(engine, request)

    @wrap(f"{_SCHEDULER}.schedule", lazily=True)
    def note_whole_prompts(schedule: Original, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        batch = schedule(scheduler, *args, **kwargs)
        requests = (scheduler.requests[name] for name in batch.num_scheduled_tokens)
        batch.answered = {each.request_id for each in requests if each.sampling_params and not each.is_prefill_chunk}
        return batch

    @wrap(f"{_SCHEDULER}.update_from_output", lazily=True)
    def give_tokens(update: Original, scheduler: Any, batch: Any, output: Any) -> Any:
        if batch.answered:
            token = _TOKEN % scheduler.vllm_config.model_config.get_vocab_size()
            output.sampled_token_ids = [[token] if name in batch.answered else [] for name in output.req_ids]
        return update(scheduler, batch, output)


def _fill_answers(hooks: Hooks) -> None:
    """In the process that asked. The script may size its own work by an answer's length."""
    left_short = []

    @wrap("vllm.v1.engine.output_processor:OutputProcessor.process_outputs", lazily=True)
    def fill(process: Original, processor: Any, engine_core_outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        for output in engine_core_outputs:
            if output.new_token_ids and (state := processor.request_states.get(output.request_id)):
                hooks.found("vllm_answers")
                if state.logprobs_processor.num_logprobs is None:
                    output.new_token_ids = output.new_token_ids * state.max_tokens_param
                elif state.max_tokens_param > 1:
                    left_short.append(output.request_id)
        return process(processor, engine_core_outputs, *args, **kwargs)

    def doubt_short_answers() -> None:
        if left_short and torch.cuda.is_initialized():
            hooks.found("vllm_short_answers")

    hooks.at_end.append(doubt_short_answers)
