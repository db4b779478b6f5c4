"""What result.json holds. docs/reference/results.md explains each field.

Both records are plain dicts at run time, and what is not known is absent. A run has figures, and only a conclusion
makes a result of them.
"""

from __future__ import annotations

from typing import Any, Literal, TypeVar, cast

from typing_extensions import TypedDict  # pydantic takes no other before Python 3.12

from ...devices.device import DeviceKind
from ...traces.oom_record import Holder, OomRecord
from .cure import Cure, LeverUse

FORMAT_VERSION = 1
INTERRUPTED = "interrupted"  # the reason of a trial that the user stopped

Status = Literal["ok", "oom", "unsupported", "timeout", "failed"]
Weight = Literal["doubt", "inexact", "note"]
_T = TypeVar("_T")


class Recorded(TypedDict, total=False):
    source: str
    allocator: str
    peak_reserved_bytes: int


class StoredFinding(TypedDict):
    code: str
    weight: Weight
    data: dict[str, Any]


class Timing(TypedDict, total=False):
    warmup: int
    repeats: int
    prefill_tokens_per_s: list[float]
    decode_tokens_per_s: list[float]


class Vllm(TypedDict, total=False):
    """Sizes are those of one card."""

    starts: bool
    is_server: bool  # vLLM's own
    cards: int
    context: int  # its max_model_len
    trained_context: int  # the most that the model allows
    longest_context: int  # that it has room for, by its own estimate, if it does not start
    weight_bytes: int
    kv_bytes: int
    kv_given_by: str  # the setting that sizes the cache in place of gpu_memory_utilization
    maps_kv: bool  # outside PyTorch's allocator
    working_bytes: int  # that it keeps for activations and graphs
    held_bytes: int  # in all


class Figures(TypedDict, total=False):
    # What ran, and where.
    workload: str
    device: str
    device_kind: DeviceKind
    device_bytes: int
    real_numbers: bool
    threads: int
    allocator: str
    allocator_source: Literal["real", "model"]
    allocator_options: dict[str, Any]

    # Memory.
    budget_bytes: int
    cap_bytes: int
    peak_live_bytes: int
    least_peak_bytes: int  # if cuDNN's leanest engines would lower the peak
    peak_reserved_bytes: int
    min_budget_bytes: int
    need: float
    allocations: int
    launches: int
    managed_bytes: int  # peak, outside the allocator
    page_moves: int
    memory_fraction: float  # that garbage_collection_threshold worked under
    peak_by_kind: dict[str, int]
    peak_holders: list[Holder]
    host_bytes: int  # estimated RAM of one machine, with all its ranks

    # After an OOM.
    remedy: str  # a sentence that sums up the cures, and under it the lines to paste
    cures: list[Cure]  # the levers that were tried, best first

    # Of a user's job.
    environment: str  # the folder of the Python environment that it ran in
    levers: dict[str, LeverUse]  # what each lever found to change
    divisible_batch: int  # in an uncapped run: the batch size, if the job has keys for it and for its accumulation
    idle_checkpointing: str  # in an uncapped run: the class of a model whose checkpointing is on, in eval mode
    world_size: int
    rank: int
    machine_ranks: int  # that share one machine's RAM
    rank_peaks: dict[str, int]  # the peak live bytes of each rank that ran
    other_contexts_bytes: int  # that the other ranks of a machine hold of a rank's card
    card: int  # whose figures these are, where a process used several
    card_peaks: dict[str, int]  # the peak live bytes of each of those
    steps: int
    shortened_at: int  # the last step before the first leap
    reached_step: int  # the job's own, that it came to with the steps that were leapt over
    largest_batch: list[list[int]]  # the shapes of its largest tensors, where batches vary
    seen: list[str]  # of largest_batch, evaluation, save and end: what the job came to beside its steps
    peak_phase: str
    refused_connections: list[str]
    asking_command: str  # for a server: the job with a client beside it
    kv_cache_tokens: int  # that vLLM gets
    vllm: Vllm
    outside_allocator_bytes: int  # the context, and NCCL's buffers

    # Generation.
    batch: int
    tokens: int
    new_tokens: int
    schedule: str
    layer_code: str  # whose code ran the layers: alloclab, or transformers
    decode_graphs: int  # that one token replays
    num_gpu_blocks: int
    num_gpu_layers: int
    num_gpu_experts: int
    kv_format: str
    weight_format: str  # exact, int8, or a checkpoint's own int4
    lossy: list[str]  # the keys that change the model's answers, as KEY=VALUE
    weight_bytes: int
    resident_kv_bytes: int
    host_pinned_bytes: int
    h2d_bytes: int
    d2h_bytes: int
    token_ids: list[int]
    text: str
    needle_found: bool

    # Time.
    prefill_launches: int
    decode_launches: int  # for each token
    prefill_tokens_per_s: float
    decode_tokens_per_s: float
    prefill_spread: float
    decode_spread: float
    timing: Timing
    est_prefill_s: float
    est_decode_s_per_token: float
    est_step_s: float
    est_host_wait_s: float  # the part of a step in which the card waits for the host
    est_communication_s: float  # the part in which it waits for other cards
    links: list[str]  # that the estimate assumed between cards, such as "NVLink at 351 GB/s"
    est_error: float  # the typical error of estimates for such a job, as a share
    samples_per_step: int  # over all ranks
    sample_shape: list[int]  # of one sample, such as its tokens
    est_samples_per_s: float  # over all ranks
    est_total_s: float  # of the whole job, where its length is known
    est_cost: float  # of the whole job on all its cards, at `device.price`
    price: float  # of one card for an hour

    # Under allocator=planned.
    plan_source: str
    plan_bytes: int
    plan_misses: int
    plan_hit_rate: float
    dry_run_s: float
    planning_s: float

    # Of a replayed recording.
    recorded: Recorded
    events: int

    # Of the worker.
    wall_s: float
    peak_host_bytes: int
    versions: dict[str, str]


class Result(Figures, total=False):
    format_version: Literal[1]
    status: Status
    reason: str
    oom: OomRecord
    findings: list[StoredFinding]
    doubts: list[str]
    doubt_codes: list[str]  # one for each of those. A result from before they existed has none
    inexact: list[str]
    notes: list[str]

    # Only from `api.run`.
    name: str
    params: dict[str, Any]
    folder: str


class Sample(TypedDict, total=False):
    """A line of progress.jsonl."""

    phase: str
    share: float
    step: int  # the job's latest
    time_s: float
    live_bytes: int
    peak_live_bytes: int
    reserved_bytes: int


def without_unknowns(data: _T) -> _T:
    """Drops the fields that are None, at every depth."""
    if isinstance(data, dict):
        return cast(_T, {key: without_unknowns(value) for key, value in data.items() if value is not None})
    return data


def cards_of(figures: Figures) -> int:
    """How many the whole job uses."""
    return figures.get("world_size", 1) if figures.get("world_size", 1) > 1 else len(figures.get("card_peaks", [0]))


def figures_of(data: dict[str, Any]) -> Figures:
    """Those that come from outside the type checker's sight, such as an allocator's own."""
    return cast(Figures, without_unknowns(data))
