"""What each program prints when memory runs out, what that means, and what to do. A new program is a new row.

Phrases are written as they are printed. Patterns are for squeezed text: see log_text.py.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..oom_record import OomRecord
from ..verdict import Verdict
from . import library_messages as figures
from . import other_backends, torch_messages
from .log_text import Message

_ABSURD_CARDS = 100  # a request that would fill so many is no size that a job means


@dataclass(frozen=True)
class Wording:
    """A message that reports an OOM."""

    obstacle: str  # the row's code in a diagnosis. PyTorch's rows have none, since their figures decide it
    phrases: tuple[str, ...]  # that the message begins with
    verdict: Verdict = "unknown"
    headline: str = ""
    cause: str = ""
    caveat: str = ""
    cure: str | Callable[[OomRecord], str] = ""
    backend: str = ""  # as in a diagnosis
    followed_by: str = ""  # a pattern that the message must have too
    read: Callable[[Message], OomRecord | None] = lambda _: {}  # its figures, which overrule the row. None: not this
    is_vague: bool = False  # other messages quote it, so it yields to them
    is_hint: bool = False  # it only suggests an OOM, so it yields to any message that reports one
    follows_faults: bool = False  # it is also printed after a kernel's fault, when every call fails


def _is_the_jobs_own(oom: OomRecord) -> bool:
    return oom["verdict"] not in ("others", "host") and oom.get("obstacle") not in ("request", "driver")


def _is_full(oom: OomRecord) -> bool:
    """A cure for fragmentation or for a cap holds whatever the job was doing."""
    return _is_the_jobs_own(oom) and oom["verdict"] in ("capacity", "unknown") and oom.get("obstacle") != "library"


def _is_absurd(oom: OomRecord) -> bool:
    is_too_large = oom.get("obstacle") == "request"
    return is_too_large and oom.get("requested_bytes", 0) >= _ABSURD_CARDS * oom.get("total_bytes", 0)


def _is_a_garbage_size(oom: OomRecord) -> bool:
    return oom.get("obstacle") == "request"


@dataclass(frozen=True)
class Circumstance:
    """What a program was doing when PyTorch or CUDA ran out. Its cure replaces theirs."""

    obstacle: str
    headline: str
    cure: str
    cause: str = ""
    caveat: str = ""
    in_traceback: str = ""  # patterns, of which one must match
    in_last_frame: str = ""
    in_message: str = ""
    applies: Callable[[OomRecord], bool] = _is_the_jobs_own


def _vllm_share_cure(oom: OomRecord) -> str:
    percent = 100 * oom.get("free_bytes", 0) // max(oom.get("total_bytes", 0), 1)
    lower = f"lower --gpu-memory-utilization to {percent / 100:.2f} or less"
    if oom["verdict"] != "others":
        return lower
    return f"find the other processes with nvidia-smi and stop them, or, if the model fits in what is free, {lower}"


_PYTORCH = (
    Wording("", ("out of memory. Tried to allocate",), read=other_backends.caching),
    Wording("", ("Allocation on device",), read=torch_messages.malloc_async),
    Wording("", ("Allocation was preemptively rejected",), read=torch_messages.rejected),
    Wording("", ("CUDA OOMs:",), read=torch_messages.memory_summary, is_hint=True),
    Wording("", ("failed with OOM on device",), read=torch_messages.retried, is_hint=True),
    Wording(
        "cut short",
        ("CUDA out of memory", "HIP out of memory"),
        cause="the message is cut short",
        cure='explain the whole message, from "Tried to allocate" to its last figure',
        is_hint=True,
    ),
    Wording(
        "nvml",
        ("NVML_SUCCESS ==",),
        followed_by=".{0,200} cuda caching allocator",
        headline="PyTorch failed while it wrote its OOM message",
        cause="PyTorch asks NVML about the card's processes to word an OOM, and asserts where NVML refuses, as on MIG",
        caveat="the assertion gives no figures, and expandable segments can raise it on MIG with memory to spare",
        cure="treat it as an OOM: use a smaller batch, or a larger MIG slice or card. If expandable_segments is on, "
        "first try without it",
        is_hint=True,
    ),
    Wording(
        "no engine",
        ("was unable to find an engine to execute", "Unable to find a valid cuDNN algorithm to run"),
        headline="cuDNN found no way to run a convolution",
        cause="no engine of cuDNN could run the convolution, as happens when none of their workspaces fits",
        caveat="PyTorch says the same when cuDNN is broken, or is not the version that it was built for",
        cure="run it with a much smaller input. If that works it is memory: use a smaller batch, or work in tiles. "
        "If not, look for another cuDNN on LD_LIBRARY_PATH",
        is_hint=True,
        follows_faults=True,
    ),
)

_RMM_CURE = (
    "raise the pool's limit if the card has room. To see what it needs, log with rmm.enable_logging() and explain "
    "that file"
)
_CUPY_PHRASES = ("Out of memory allocating", "out of memory to allocate")
_POOLS = (
    Wording("rmm pool", ("Maximum pool size exceeded",), "budget", cure=_RMM_CURE, read=figures.rmm_pool),
    Wording(
        "rmm limit",
        ("Exceeded memory limit (failed",),
        "budget",
        cause="the request would pass the limit of RMM's limiting adaptor",
        cure=_RMM_CURE,
        read=figures.request,
    ),
    Wording(
        "cupy limit",
        _CUPY_PHRASES,
        "budget",
        cure="raise the limit (set_limit, or CUPY_GPU_MEMORY_LIMIT), or hold fewer arrays",
        read=partial(figures.cupy, past_limit=True),
    ),
    Wording(
        "cupy",
        _CUPY_PHRASES,
        cure="compare what is held with the card's size in nvidia-smi. If the pool's used_bytes() is near it, "
        "hold fewer arrays; if not, look for other processes",
        read=partial(figures.cupy, past_limit=False),
    ),
)

_SERVERS = (
    Wording(
        "vllm share",
        ("Free memory on device",),
        headline="vLLM's share is not free",
        cure=_vllm_share_cure,
        read=figures.vllm_startup,
    ),
    Wording(
        "vllm cache",
        (
            "No available memory for the cache blocks",
            "larger than the available KV cache memory",
            "tokens that can be stored in KV cache",
        ),
        "budget",
        headline="too little is left for vLLM's KV cache",
        cause="after the weights and activations, vLLM's share of the card leaves too little for the KV cache",
        caveat="the message does not say whether the whole card would be enough",
        cure="lower --max-model-len, or raise --gpu-memory-utilization. If the weights nearly fill the card, "
        "quantize them or add cards",
        read=figures.vllm_cache,
    ),
    Wording(
        "sglang share",
        ("Not enough memory. Please try to increase --mem-fraction-static", "leave no GPU memory for the KV cache"),
        "budget",
        headline="too little is left for SGLang's KV pool",
        cause="after the weights, SGLang's static share of the card leaves nothing for the KV pool",
        cure="raise --mem-fraction-static. If the weights nearly fill the card, quantize them or add cards (--tp)",
        read=figures.sglang_weights,
    ),
    Wording(
        "sglang pool",
        ("Prefill out of memory", "Decode out of memory"),
        "budget",
        headline="SGLang's KV pool is full",
        cause="the running requests have more tokens than SGLang's KV pool holds",
        cure="lower --max-running-requests or --chunked-prefill-size, or raise --mem-fraction-static",
    ),
    Wording(
        "llama.cpp",
        ("cuda_buffer_type_alloc_buffer: allocating",),
        cure="put fewer layers on the card (-ngl), or lower the context (-c). For the KV cache, -ctk q8_0 -ctv q8_0 "
        "nearly halves it; for compute buffers, lower -ub",
        read=figures.llama_cpp,
    ),
)

_OTHER_BACKENDS = (
    Wording(
        "mps",
        ("MPS backend out of memory",),
        "budget",
        headline="PyTorch's MPS allocator is at its limit",
        cause="PyTorch's MPS allocator is at its limit",
        cure="hold less at once, with a smaller batch or picture, float16, or work in tiles. The limit is a share of "
        "the Mac's RAM: PYTORCH_MPS_HIGH_WATERMARK_RATIO raises it, and the Mac may then swap or freeze",
        backend="MPS",
        read=other_backends.mps,
    ),
    Wording(
        "metal",
        ("[metal::malloc]", "CallbackErrorOutOfMemory"),
        headline="Metal ran out",
        cause="the Mac's GPU could not get the memory that it asked for",
        cure="use a smaller batch, context or model, or quantize it, and close other programs: they share the RAM",
        backend="Metal",
    ),
    Wording(
        "xpu block",
        (),  # `other_backends.caching` finds it
        headline="one block is too large for this Intel card",
        cure="split the tensor, or the operation that makes it, so that each part is under 4 GiB",
    ),
    Wording(
        "xla",
        (
            "RESOURCE_EXHAUSTED: Out of memory",
            "RESOURCE_EXHAUSTED: Failed to allocate",
            "RESOURCE_EXHAUSTED: Error allocating device buffer",
            "Ran out of memory in memory space",
        ),
        headline="JAX's own pool is full",
        cause="XLA, which JAX runs on, found no room in its own pool. The message does not say what holds that",
        cure="hold less at once, with a smaller batch, jax.checkpoint or donated arguments. On a GPU the pool is 75% "
        "of the card, which XLA_PYTHON_CLIENT_MEM_FRACTION raises",
        backend="JAX",
        read=other_backends.xla,
    ),
    Wording(
        "tensorflow",
        ("OOM when allocating tensor", "ResourceExhaustedError: failed to allocate memory"),
        headline="TensorFlow's own pool is full",
        cause="TensorFlow found no room in its own pool, which takes nearly all that the card has free",
        cure="hold less at once, with a smaller batch or mixed precision. If the pool is small, stop the other "
        "programs on the card. TF_GPU_ALLOCATOR=cuda_malloc_async can help with fragmentation",
        backend="TensorFlow",
        read=other_backends.tensorflow,
    ),
    Wording(
        "onnx runtime",
        ("is smaller than requested bytes of", "Failed to allocate memory for requested buffer of size"),
        headline="ONNX Runtime's own arena is full",
        cause="ONNX Runtime's arena could not grow: it is at its limit, or the device is full",
        cure="in the provider's options, raise gpu_mem_limit if it is set, and set arena_extend_strategy to "
        "kSameAsRequested. Otherwise use a smaller batch or input, or fewer sessions",
        backend="ONNX Runtime",
        read=other_backends.onnx_runtime,
    ),
    Wording(
        "paddle",
        ("Out of memory error on GPU",),
        headline="Paddle's allocator ran out",
        cause="Paddle found no room on the card",
        cure="use a smaller batch or input, and stop the other programs on the card",
        backend="Paddle",
        read=figures.request,
    ),
    Wording(
        "on chip",
        ("out of resource:",),
        headline="a kernel's on-chip shared memory, not the card's",
        cure="give the kernel smaller blocks, or a lower num_stages. For FlexAttention those are its kernel_options. "
        "A smaller batch will not help",
        backend="Triton",
        read=other_backends.on_chip,
    ),
)

_WITHOUT_FIGURES = (
    "error: out of memory",  # CUDA's runtime and driver, and HIP; also CUDA_ERROR_OUT_OF_MEMORY, squeezed
    "error 2: out of memory",
    "error (2) : out of memory",
    "error [CUDA]: out of memory",
    "failure 'out of memory'",
    "failure 2 'out of memory'",
    "failed: out of memory",
    "(out of memory)",
    "assert: out of memory",
    "cudaErrorMemoryAllocation",
    "Failed to CUDA calloc",
)
_HOST_CURE = "give the job more host RAM, or use fewer loader workers and load the weights straight to the card"
_KILLED = {
    "verdict": "host",
    "cause": "a process was killed by signal 9, which is how the kernel and job schedulers answer a lack of host RAM",
    "caveat": "a person or a time limit can send that signal too: dmesg, or the scheduler's log, says who did",
    "cure": f"{_HOST_CURE}. Each rank loads and offloads its own copy, so offload less or run fewer on a host",
    "read": figures.host_share_in_use,
    "is_hint": True,
}
_HOST = (
    Wording(
        "host",
        (
            "DefaultCPUAllocator: can't allocate memory",
            "DefaultCPUAllocator: not enough memory",
            "ArrayMemoryError: Unable to allocate",
            "Out of memory: Killed process",
            "oom-kill event",
            "oom_kill event",
            "Reason: OOMKilled",
            "due to the node running low on memory",
        ),
        "host",
        cause="the host ran out of RAM; the card is not the cause",
        cure=_HOST_CURE,
        read=figures.request,
    ),
    Wording(
        "pinned",
        _WITHOUT_FIGURES,
        "host",
        headline="pinned host memory ran out, not the card",
        cause="pinned host memory ran out; the card is not the cause",
        cure="pin less (pin_memory=False, fewer workers, a lower prefetch_factor, less offloading), or give the job "
        "more host RAM. WSL allows little pinned memory",
        read=figures.while_pinning,
        is_vague=True,
    ),
    Wording(
        "shm",
        (
            "insufficient shared memory (shm)",
            "workers are out of shared memory",
            "unable to allocate shared memory(shm)",
            "unable to write to file </torch_",
            "Error while creating shared memory segment",
        ),
        "host",
        headline="the host's /dev/shm is full",
        cause="/dev/shm, through which the job's processes pass their data, is full; the card is not the cause",
        cure="give the container more of it (docker run --shm-size=8g, or --ipc=host; in Kubernetes, an emptyDir in "
        "memory), or use fewer loader workers or a lower prefetch_factor",
    ),
    # Each tells of the first process to fail. A launcher may itself kill the others.
    Wording(
        "killed",
        (
            "exits with return code = -9",  # DeepSpeed
            "failed (exitcode: -9)",  # torchrun
            "died with <Signals.SIGKILL",  # accelerate
            "terminated with signal SIGKILL",  # torch.multiprocessing
            "is killed by signal: Killed",  # a DataLoader's worker
            "exited on signal 9 (Killed)",  # mpirun
        ),
        **_KILLED,
    ),
    Wording("killed", ("Root Cause (first observed failure)",), followed_by=r".{0,300} exitcode -9 \(", **_KILLED),
)

_OUTSIDE = {
    "headline": "outside PyTorch's allocator",
    "cure": "check nvidia-smi for other processes. If there are none, leave the library room: call "
    "torch.cuda.empty_cache() before it, or use a smaller batch",
    "read": figures.outside_pytorch,
    "is_vague": True,
}
_LIBRARIES = (
    Wording(
        "no torch",
        (),  # `figures.outside_pytorch` finds it
        headline="the log does not show what holds the memory",
        cure="look for other processes on the device. If there are none, use a smaller batch, input or model",
        is_vague=True,
    ),
    Wording("outside", _WITHOUT_FIGURES, **_OUTSIDE),
    Wording(
        "outside",
        ("STATUS_ALLOC_FAILED", "CUFFT_ALLOC_FAILED", "DEVICE_ALLOCATION_FAILED", "bad_alloc: out_of_memory"),
        follows_faults=True,
        **_OUTSIDE,
    ),
)
WORDINGS = (*_PYTORCH, *_POOLS, *_SERVERS, *_OTHER_BACKENDS, *_HOST, *_LIBRARIES)

_FSDP_SAVE: dict[str, Any] = {
    "headline": "a full state dict on the card",
    "cause": "to save the model, FSDP was gathering its full state dict on the card, beside what training holds",
    "cure": "gather it on the host: FullStateDictConfig(offload_to_cpu=True, rank0_only=True), or under "
    "fully_shard, StateDictOptions(full_state_dict=True, cpu_offload=True). Or save shards",
}
# The first that matches counts.
CIRCUMSTANCES = (
    Circumstance(
        "object size",
        "a garbage size came from another rank",
        "check that every rank makes the same collective calls in the same order, with none under an `if rank == 0`, "
        "and that each has chosen its own card first. TORCH_DISTRIBUTED_DEBUG=DETAIL finds a mismatch",
        cause="a collective of Python objects first exchanges their sizes, and this rank took the data of another "
        "call for one. More memory will not help",
        in_traceback="in (all gather object|gather object|(broadcast|scatter|recv) object list)",
        applies=_is_a_garbage_size,
    ),
    Circumstance(
        "extension",
        "an extension asked for a size that no job means",
        "rebuild the extension for this card: set TORCH_CUDA_ARCH_LIST to its compute capability, and install it "
        "again without the cached build. If the size stays, check its inputs for NaN",
        cause="a compiled extension whose kernels were not built for the card runs none of them, and then takes a "
        "size from memory that nothing wrote",
        in_last_frame=r"(=|return) (c|(?!torch\.) [\w.]{0,60} (\.c|cuda|ext|backend)) \.\w+\(",
        applies=_is_absurd,
    ),
    Circumstance(
        "fsdp clone",
        caveat="FSDP only warns of this and goes on, so the checkpoint that was saved may be broken: load it and check",
        in_last_frame=r"failed to clone\(\) tensor with name",
        applies=lambda _: True,
        **_FSDP_SAVE,
    ),
    Circumstance("fsdp save", in_traceback="in full (pre|post) state dict hook|in gather state dict", **_FSDP_SAVE),
    Circumstance(
        "vllm warm-up",
        "vLLM's cache left no room for its warm-up",
        "lower max_num_seqs or gpu_memory_utilization (--max-num-seqs, --gpu-memory-utilization), or do without CUDA "
        "graphs (--enforce-eager)",
        cause="vLLM fills its share of the card with KV cache, and then captures graphs and warms up in what is left",
        in_traceback="/vllm/.* in (dummy sampler run|dummy pooler run|capture model|compile or warm up model)",
        in_message="when warming up (sampler|pooler)",
    ),
    Circumstance(
        "server weights",
        "the weights do not fit",
        "quantize the weights, or split them over more cards (vLLM's --tensor-parallel-size, SGLang's --tp)",
        cause="the server ran out while it loaded the model, before it had a KV cache",
        in_traceback="/(vllm|sglang)/.* in (load model|create weights)",
    ),
    Circumstance(
        "vllm",
        "too little is left beside vLLM's KV cache",
        "lower --gpu-memory-utilization, --max-num-batched-tokens or --max-num-seqs",
        in_traceback="/vllm/",
    ),
    Circumstance(
        "sglang",
        "too little is left beside SGLang's KV pool",
        "lower --mem-fraction-static, --chunked-prefill-size or --cuda-graph-max-bs",
        in_traceback="/sglang/",
        in_last_frame="capture cuda graph failed",
    ),
    Circumstance(
        "llama.cpp pool",
        "too little is left beside llama.cpp's buffers",
        "put fewer layers on the card (-ngl), or lower the context (-c) or the batch (-ub)",
        in_message="ggml-cuda|ggml cuda",
    ),
    Circumstance(
        "checkpoint",
        "a checkpoint was loaded straight onto the card",
        "load it on the host, with torch.load(..., map_location='cpu'), and delete it once it is copied",
        cause="torch.load puts each tensor back on the card that it was saved from, beside what the job holds there",
        in_traceback=r"serialization\.py .{0,20} in ((default)? restore location|load tensor|deserialize)",
    ),
    Circumstance(
        "weights",
        "the model's weights do not fit",
        "load the weights in 16 bits or quantized, free any earlier model first, or use a larger card or several",
        cause="the job ran out while it put a model on the card, before it had used a batch",
        in_traceback=r"modules /? module\.py .{0,20} in apply|(modeling|pipeline) utils\.py .{0,20} in from pretrained",
        applies=_is_full,
    ),
    Circumstance(
        "optimizer",
        "the optimizer's step does not fit",
        "use fused=True or foreach=False, which need no temporary copies, an 8-bit optimizer, or fewer trained weights",
        cause="the optimizer's state and temporaries grow with the trained weights, and not with the batch",
        in_traceback=r"torch /? optim /? \w+\.py .{0,20} in (init group|multi tensor|single tensor)",
        applies=_is_full,
    ),
)
ROWS: dict[str | None, Wording | Circumstance] = {
    row.obstacle: row for row in (*WORDINGS, *CIRCUMSTANCES) if row.obstacle
}
