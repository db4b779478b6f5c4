"""Why the probe cannot measure a job, for each code with which it refuses."""

from __future__ import annotations

from typing import Any

from .base import worded

_NOTHING = "compute nothing on the virtual GPU: use model.weights=random, or device=cuda"

REFUSALS = {
    "cannot_run": "{reason}",
    "library_lacks": (
        "{library} lacks {name}, which alloclab relies on, so its figures could be wrong. "
        "docs/reference/libraries.md names the releases that work"
    ),
    "no_caching": "PYTORCH_NO_CUDA_MEMORY_CACHING=1 leaves no allocator to measure: give allocator=caching",
    "own_pluggable": (
        "the script installs a pluggable allocator of its own, which cannot be measured: take that out, and choose "
        "one with allocator="
    ),
    "pool_with_allocator": (
        "a MemPool with an allocator of its own took memory beside that of allocator={allocator}, which holds its "
        "whole cap: use remap, caching or expandable"
    ),
    "shares_tensors": (
        "sharing a CUDA tensor with another process (CUDA IPC) is not supported under allocator={allocator}: send a "
        "copy on the CPU, or use caching or expandable"
    ),
    "graphs_compute_nothing": "CUDA graphs " + _NOTHING,
    "kernels_compute_nothing": "the kernels of torch.compile and Triton " + _NOTHING,
    "needs_binaries": "AOTInductor and cpp_wrapper need kernels' binaries, which the virtual GPU does not make",
    "waits_for_objects": (
        "rank {rank} waits at {line} for Python objects that only another rank has. Under rank=auto it gets those of "
        "earlier ranks, but never a later one's"
    ),
    "waits_for_key": "the job waits for another rank to put {key!r} in its store, and only one rank runs",
    "rpc": "torch.distributed.rpc needs its other processes, and one rank runs",
    "ranks_with_real_numbers": (
        "one rank of {world_size} cannot compute the job's real numbers: run it with shapes only"
    ),
    "too_many_ranks": "the job has {world_size} ranks, which is over the limit of {most}",
    "too_many_cards": "rank={rank} would use cuda:{card}, and PyTorch supports {most} cards a machine",
    "too_many_workers": "mp.spawn's {workers} workers share a queue or a lock, so all must run; {most} can",
    "ddp_spawn_rank": "Lightning's ddp_spawn waits for rank 0's results: use rank=0, or strategy=ddp",
    "missing_card": "the job asked for cuda:{card}, which it was not shown: give device.count={count}",
    "plug_in_on_cards": (
        "the job uses several cards, and allocator={allocator} serves one: set serves_several_cards in its class, if "
        "a copy of it can open a pool of its own"
    ),
    "quantized_checkpoint": (
        "a model that was saved with {method} quantization cannot be built from its config alone: download its "
        "weights first"
    ),
    "vllm_split": (
        "vLLM with {key}={value} is not supported, only tensor_parallel_size. A replica of data parallelism needs as "
        "much as vLLM does without it"
    ),
    "vllm_uncapped": "vLLM sizes its KV cache from the card, so on a card without a limit it is another job",
}


def reason_of(refusal: dict[str, Any]) -> str:
    return worded(REFUSALS[refusal["code"]], refusal)
