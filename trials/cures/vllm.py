"""After an OOM in a job with vLLM, which has no uncapped run: it would fill any card. So nothing here was tried."""

from __future__ import annotations

import math

from ...devices.units import format_bytes
from ..records.result import Figures
from ..run import FINISHED, Purpose, Run

_FIT = "`fit` tries {}: put {{}} in the command where that number goes"


def advice_for_vllm(measured: Run) -> Run:
    return Run(FINISHED, Figures(remedy=_advice(measured)), purpose=Purpose.CURE)


def _advice(measured: Run) -> str:
    vllm, oom = measured.figures["vllm"], measured.ending.oom or {}
    if longest := vllm.get("longest_context"):
        room = f"by vLLM's own estimate max_model_len can be {longest} at most, and it was given {vllm['context']}"
        return f"{room}. {_FIT.format('that, or more cards')}"
    given_by = vllm.get("kv_given_by")
    if not vllm["starts"] and given_by:
        return f"lower {given_by}, or leave it out so that vLLM gives its KV cache what is left"
    if not vllm["starts"]:
        return f"vLLM needs more cards, or a quantized model. {_FIT.format('tensor_parallel_size')}"
    missing_bytes = oom.get("live_bytes", 0) + oom.get("requested_bytes", 0) - oom.get("card_bytes", 0)
    if "others_bytes" not in oom or missing_bytes <= 0:
        setting = (given_by or "gpu_memory_utilization") if "kv_bytes" in vllm else "max_num_batched_tokens"
        return f"vLLM starts, and keeps too little free for what follows: lower its {setting}"
    held, missing = format_bytes(vllm["held_bytes"]), format_bytes(missing_bytes)
    lacking = f"vLLM holds {held}, and the script needs at least {missing} more"
    if missing_bytes >= vllm.get("kv_bytes", 0):
        return f"{lacking}, which is more than its KV cache takes: give the script a card of its own"
    less_bytes = missing_bytes + measured.figures["outside_allocator_bytes"]
    if given_by:
        return f"{lacking}. Try lowering {given_by} by {min(math.ceil(100 * less_bytes / vllm['kv_bytes']), 99)}%"
    share = (vllm["held_bytes"] - less_bytes) / measured.figures["device_bytes"]
    return f"{lacking}. Try gpu_memory_utilization={math.floor(100 * share) / 100:g}, which leaves it less KV"
