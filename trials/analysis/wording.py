"""What a result says for each of the probe's findings. The fields are the finding's data; `:bytes` formats a size."""

from __future__ import annotations

import string
from typing import Any

from ...devices.units import format_bytes
from ...probe.capture import Finding
from ..records.result import DoubtCode

_SEVERAL = (
    "several cards in one process (a device_map over two, DataParallel, tensors on two indices) are not supported"
)
_NOTHING = "compute nothing on the virtual GPU: use model.weights=random, or device=cuda"

NOTES = {
    "no_events": "{allocator} records no trace, and its cap bounds live bytes only",
    "too_many_events": "no trace was kept: the program made more events than one can hold",
    "no_step_time": "a step's time is not estimated: that needs torch.library.get_kernel, which torch {torch} lacks",
    "settings_followed": "the script set PyTorch's allocator to {settings}",
    "settings_overridden": "allocator={allocator} overrides the script's own setting {settings}",
    "variable_followed": "the job's own {variable}={value} was followed",
    "variable_overridden": "allocator={allocator} overrides the job's own {variable}={value}",
    "fraction_followed": (
        "the script's own memory fraction of {fraction:g} was followed: it caps the allocator at {cap_bytes:bytes}"
    ),
    "fraction_overridden": "the budget overrides the script's own memory fraction of {fraction:g}",
    "pool_shared": "the script's MemPool is not kept apart: {allocator} serves it from its one pool",
    "torchrun_one_rank": (
        "torchrun started one rank. For --nproc_per_node=gpu or auto, list the machine's cards at the start of "
        "the command, as in CUDA_VISIBLE_DEVICES=0,1,2,3"
    ),
    "deepspeed_one_rank": "deepspeed started one rank on each machine: give it --num_gpus, as many as a real one has",
    "own_flash_attention": "flash-attn is not installed, so flash_attention_2 ran on PyTorch's own flash kernels",
    "trained_detector": "a detector's heads were given as many regions as a trained model would send them",
    "all_workers_ran": "mp.spawn's {workers} workers share a queue or a lock, so all of them ran",
    "data_parallel_alone": "DataParallel found one card, so it took the whole batch",
    "weights_absent": (
        "the weights of {name} are not on this machine and were not downloaded: the config gave their shapes"
    ),
    "vllm_starts": (
        "vLLM starts, with {tokens:,} tokens of KV: {requests:.2f} requests of max_model_len={longest:,}. "
        "No weights were loaded"
    ),
    "vllm_maps_cache": "vLLM maps its KV cache from the driver, in what is left of the card: the peaks leave it out",
}

INEXACT = {
    "spread_indices": (
        "indices that nobody computed (top-k, argmax, sort, sampling) were spread evenly, and any routing too"
    ),
    "values_capped": "host values reached their cap on RAM, so {tensors} small tensors got placeholders",
    "unknown_calls": "{calls} CUDA calls are not supported and failed; trial.log names them",
    "recurrent_layers": "recurrent layers ran on PyTorch's own kernels; a real card would use cuDNN's",
    "autotune_untimed": "max-autotune timed nothing: a card may pick other kernels, and takes memory to try them",
    "invented_weights": "the CPU computed with weights that were not loaded, first at {line}: they were random numbers",
    "quantized_while_loading": (
        "the model was quantized while it loaded, which briefly holds one layer unquantized; its own checkpoint "
        "would not"
    ),
    "no_outliers": (
        "no activation was taken for an outlier; 8-bit layers keep a 16-bit copy of the few columns that are"
    ),
    "no_hub_kernels": "transformers ran its own layers, not kernels from the hub; USE_HUB_KERNELS=YES downloads those",
    "vllm_graphs": "vLLM's CUDA graphs and loaded kernels take no memory here, so a card has somewhat less for KV",
    "vllm_sampler": "vLLM sampled with its own kernels, where it may use FlashInfer's",
}

DOUBTS: dict[str, tuple[DoubtCode, str]] = {
    "stopped_early": (
        "stopped_early",
        "the job was stopped after step {steps:,}, so later work, such as an evaluation, a save or a later epoch, was "
        "not seen; steps=null runs it to its end",
    ),
    "shortened": (
        "stopped_early",
        "the job was shortened after step {step:,}, so work that only a later step, batch or epoch starts was not "
        "seen; steps=null runs all of it",
    ),
    "vllm_stopped": (
        "stopped_early",
        "the job was stopped once vLLM had started, so whatever it then puts on the card beside vLLM was not seen",
    ),
    "array_tasks": (
        "other_tasks",
        "only task {task} of the array's {tasks:,} ran, and the others may need more: run each that differs, as with "
        "sbatch --array={last}",
    ),
    "step_tasks": (
        "other_tasks",
        "only task {task} of srun's {tasks:,} ran, and it joined no process group: the others may need more",
    ),
    "tasks_share_card": ("other_tasks", "{tasks:,} of srun's tasks share each card, and one was measured alone"),
    "long_loader": (
        "stopped_early",
        "only the first {batches:,} batches of the loader at {line} were read, and a later one may be larger; "
        "steps=null runs the job to its end",
    ),
    "unread_loader": (
        "stopped_early",
        "the job was shortened, and never read the loader at {line}; steps=null runs it to its end",
    ),
    "long_evaluation": (
        "growth",
        "the evaluation over the loader at {line} keeps {size_bytes:bytes} of each batch, and was stopped after "
        "{batches:,}; steps=null runs it to its end",
    ),
    "one_step": ("one_step", "only one step ran, and most jobs peak in their second, once the optimizer has its state"),
    "late_fraction": (
        "late_fraction",
        "the script set a memory fraction of {fraction:g} after its first tensor, which is too late for "
        "{allocator}'s pool: give utilization= instead",
    ),
    "ranks_send": (
        "ranks_differ",
        "ranks send to each other at {line}, so they may hold different things, as a pipeline's stages do. Only rank "
        "{rank} was measured, and rank=auto runs them all",
    ),
    "kept_own_none": ("ranks_differ", "rank {rank} kept its own None at {line}, where another rank sends it an object"),
    "lone_worker": (
        "ranks_differ",
        "only worker {index} of mp.spawn's {workers} ran, and it joined no process group: the others may differ, or "
        "share its card",
    ),
    "assumed_dtype": (
        "assumed_dtype",
        "neither the config nor the job gives a dtype, so float32 was taken for that of the weights; if they were "
        "saved in 16 bits, they need half the memory",
    ),
    "offloaded_model": (
        "offloaded_model",
        "device_map={device_map!r} found no room on the card for all of {model}: from {first} on, it stays on the "
        "host, which needs the RAM for it and is far slower",
    ),
    "vllm_ignores_budget": (
        "vllm_cache",
        "vLLM sizes its KV cache from the whole card, not from the budget: give it gpu_memory_utilization",
    ),
    "vllm_no_size": ("vllm_cache", "vLLM starts, but this model or release of vLLM gives no size for its KV cache"),
}

REFUSALS = {
    "cannot_run": "{reason}",
    "library_lacks": (
        "{library} lacks {name}, which alloclab relies on, so its figures could be wrong. docs/environments.md names "
        "the releases that work"
    ),
    "no_caching": "PYTORCH_NO_CUDA_MEMORY_CACHING=1 leaves no allocator to measure: give allocator=caching",
    "own_pluggable": (
        "the script installs a pluggable allocator of its own, which cannot be measured: take that out, and choose "
        "one with allocator="
    ),
    "pool_with_allocator": (
        "a MemPool with an allocator of its own cannot work under allocator={allocator}: use caching"
    ),
    "pool_snapshot": "MemPool.snapshot() cannot work under allocator={allocator}: use caching",
    "graphs_need_pools": (
        "CUDA graphs (torch.cuda.graph, make_graphed_callables, and torch.compile's reduce-overhead and max-autotune) "
        "cannot work under allocator={allocator}, which has no private pools: use caching or expandable"
    ),
    "nccl2_needs_snapshots": (
        "PyTorch's backend nccl2, which nccl means from torch 2.15, aborts under allocator={allocator}, on a real card "
        "too: use caching or expandable. Up to torch 2.15, TORCH_DIST_USE_NCCL2=0 gives nccl the earlier backend"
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
    "data_parallel": "the job uses DataParallel over {cards} cards: " + _SEVERAL + ". Use DistributedDataParallel",
    "missing_card": (
        "the job asked for cuda:{card}, and " + _SEVERAL + ". If each of its processes keeps to one card, list the "
        "machine's cards at the start of the command, as in CUDA_VISIBLE_DEVICES=0,1"
    ),
    "several_cards": "the job put tensors on {cards}: " + _SEVERAL,
    "quantized_checkpoint": (
        "a model that was saved with {method} quantization cannot be built from its config alone: download its "
        "weights first"
    ),
    "vllm_server": "vLLM's server cannot run on the virtual GPU: give the same settings to vllm.LLM(...) in a script",
    "vllm_split": "vLLM with {key}={value} needs several cards, and the virtual GPU is one",
    "vllm_uncapped": "vLLM sizes its KV cache from the card, so on a card without a limit it is another job",
}


class _Formatter(string.Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        return format_bytes(value) if format_spec == "bytes" else format(value, format_spec)


def worded(template: str, finding: Finding) -> str:
    return _Formatter().format(template, **finding)
