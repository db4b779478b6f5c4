"""What to do about each verdict, where no trial has tried a cure."""

from __future__ import annotations

from ...devices.units import format_bytes
from ...traces.formats.programs import ROWS
from ...traces.oom_record import OomRecord

_RECORD = (
    "call torch.cuda.memory._record_memory_history() at the start and _dump_snapshot() when it fails, "
    "and explain that file"
)
_SHRINK = "a smaller batch or sequence, activation checkpointing, or lower precision"

NO_MESSAGE = """\
Give it the job's standard error too (2>&1). If the job only said Killed,
the host may have run out of RAM: see dmesg. To learn whether a job fits:
{command}"""
NO_EVENTS = (
    "call torch.cuda.memory._record_memory_history() before the job allocates, and dump the snapshot when it fails"
)
KERNEL_FAULT = (
    "run again with CUDA_LAUNCH_BLOCKING=1, or on the CPU, to find the line. Token ids or labels out of range are "
    "the usual cause. More memory will not help"
)
LATER_ERROR = "start from that error. If it came soon after the OOM, check what the job's handler left half done"
OTHER_ERROR = "start from the log's first error"
OTHER_CUDA_ERROR = (
    f"{OTHER_ERROR}. cuBLAS's and cuDNN's NOT_INITIALIZED and INTERNAL_ERROR can hide a full "
    "card, and a bare bad_alloc a full host: watch nvidia-smi and free while the job runs"
)

# What PyTorch's figures show. Other programs' cures stand beside their wordings, in ROWS.
_BY_OBSTACLE: dict[str | None, str] = {
    "request": "check the shapes at the line that failed: a broadcast, or a size that was computed wrongly. "
    "If the size is meant, split that operation into chunks",
    "private pools": "capture fewer or smaller CUDA graphs, let them share one pool, or turn them off (vLLM's "
    "--enforce-eager; torch.compile without reduce-overhead). No allocator setting frees a private pool",
    "thin margin": f"hold less at once, with {_SHRINK}. Another allocator has too little to win",
    "library": "find what else in this process uses the card, and cap it: TensorFlow and JAX take most of it at "
    "start, and CuPy, NCCL and TensorRT keep memory of their own",
    "memory fraction": "raise the memory fraction (set_per_process_memory_fraction, or the same key of "
    f"PYTORCH_CUDA_ALLOC_CONF), or hold less at once, with {_SHRINK}",
    "driver": "check the host's free RAM (on Windows and WSL, the page file too), any limit on this container or "
    "vGPU, and whether another process held the card for a moment",
    "trial": "explain the trial's folder, which has the card's size and the lines that hold the memory",
}


# For PyTorch on another maker's card, where CUDA's tools and variables do not exist.
_ELSEWHERE = {
    "budget": "raise the memory fraction, if the whole job fits the card",
    "fragmentation": f"hold less at once, with {_SHRINK}, or keep the shapes the same from step to step",
    "others": "stop the other processes on the card, or pick a free one",
    "unknown": "look for other processes on the card, and for a limit on this container. Otherwise hold less at once",
}
_EXPANDABLE_ON_HIP = "set PYTORCH_HIP_ALLOC_CONF=expandable_segments:True before the job starts, if this ROCm has them"


def cure_for(oom: OomRecord) -> str:
    obstacle, verdict = oom.get("obstacle"), oom["verdict"]
    if "backend" in oom and (obstacle == "outside" or not (obstacle in ROWS or obstacle == "request")):
        return _elsewhere(oom)
    if row := ROWS.get(obstacle) or ROWS.get(verdict):  # the verdict `host` has a row
        return row.cure if isinstance(row.cure, str) else row.cure(oom)
    if obstacle in _BY_OBSTACLE:
        return _BY_OBSTACLE[obstacle]
    if verdict == "fragmentation":
        return _fragmentation(oom)
    if verdict == "capacity":
        return _capacity(oom)
    return {
        "budget": "raise the budget, the utilization or the memory fraction, if the whole job fits the card",
        "others": "find the other processes with nvidia-smi and stop them, or pick a free card with "
        "CUDA_VISIBLE_DEVICES. If they are this job's own ranks, give each its card with torch.cuda.set_device",
        "unknown": f"to see what holds the memory, {_RECORD}",
    }[verdict]


def _elsewhere(oom: OomRecord) -> str:
    if (
        oom["verdict"] == "fragmentation"
        and oom["backend"] == "HIP"
        and not oom.keys() & {"obstacle", "expandable_segments"}
    ):
        return _EXPANDABLE_ON_HIP
    return _ELSEWHERE.get(oom["verdict"]) or _capacity(oom)


def _capacity(oom: OomRecord) -> str:
    missing = oom.get("live_bytes", 0) + oom.get("requested_bytes", 0) - oom.get("card_bytes", 0)
    amount = f"at least {format_bytes(missing)} less" if "card_bytes" in oom and missing > 0 else "less"
    return f"hold {amount} at once, with {_SHRINK}; or use a larger card"


def _fragmentation(oom: OomRecord) -> str:
    if (owner := oom.get("largest_free_owner")) == "a private pool":
        return _BY_OBSTACLE["private pools"]
    if owner == "another stream":
        return "allocate on one stream, since a free block serves only the stream that it was allocated on"
    split = "PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:128"
    return {
        None: "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True before the job starts, unless it is set already",
        "on": "expandable segments are on already, so small live tensors keep their pages from being released: "
        f"hold less at once, with {_SHRINK}",
        "unsupported": f"set {split}. Expandable segments do not work on this platform",
        "too old": f"set {split} (PyTorch 1.10 on), or move to PyTorch 2.1 or later, which has expandable segments",
        "other allocator": "try another allocator or a larger budget",
    }[oom.get("expandable_segments")]
