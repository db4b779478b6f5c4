"""vLLM starts as it would, with dummy weights, and says how many tokens of KV it gets. One of its ranks runs.

Its engine has a process of its own, whose memory is taken off the card of the script that started it.
"""

from __future__ import annotations

import functools
import os
import threading
import traceback
from collections.abc import Callable
from typing import Any

import torch

from ...devices.device import MOST_VIRTUAL_BYTES
from ...devices.on_import import on_import
from ...devices.patching import Arguments, Original, patch, wrap
from ...devices.torch_names import exists
from ..hooks import Hooks
from ..neighbours import Neighbours
from .parts import Parts

RELEASES = ("vllm 0.32.0", "vllm 0.36.0")

_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",  # a rehearsal is no use of vLLM, and its card does not exist
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # it would be built with nvcc, for minutes, and never run
    "FLASHINFER_NO_DOWNLOAD": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # These reach other ranks without PyTorch's process groups.
    "VLLM_DISABLE_PYNCCL": "1",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
}
_CACHE_VARIABLES = ("VLLM_CACHE_ROOT", "FLASHINFER_WORKSPACE_BASE", "CUTE_DSL_CACHE_DIR")
_USE_VARIABLE = "ALLOCLAB_VLLM_USE"  # tells the engine's process who started it
_REPORT_S = 60  # for an engine that is ended, to write its trace
_OTHER_SPLITS = ("pipeline_parallel_size", "data_parallel_size")
_KV_SIZES = ("num_gpu_blocks_override", "kv_cache_memory_bytes")  # the first that is given decides
_PLANNERS = ("vllm.v1.core.kv_cache_planning", "vllm.v1.core.kv_cache_utils")  # the second in earlier releases
_ESTIMATE = "_estimate_max_model_len_from_groups"
# How vLLM's ValueErrors begin when memory is what it lacks.
_LACKS_MEMORY = (
    "No available memory for the cache",
    "To serve at least one request",
    "Free memory on device",
    "Cannot auto-fit max_model_len",
)


def install(parts: Parts) -> None:
    if parts.shapes_only:
        on_import("vllm.envs", functools.partial(_adapt, parts.hooks))


def _adapt(hooks: Hooks) -> None:
    # What it compiles and tunes here must not reach the user's own caches.
    cache = os.path.join(hooks.settings.cache_folder, "vllm", hooks.settings.device.name)
    os.environ.update(_ENVIRONMENT | dict.fromkeys(_CACHE_VARIABLES, cache))
    os.environ.setdefault("VLLM_DISABLE_COMPILE_CACHE", "1")  # so every trial is a first start, which may get less KV
    # It has Inductor time kernels to decide whether to combine them, and nothing runs.
    patch("torch._inductor.scheduler:Scheduler.speedup_by_combo_kernel", lambda *_: True, lazily=True)
    configuring = wrap("vllm.engine.arg_utils:EngineArgs.create_engine_config", by_name=["usage_context"], lazily=True)
    configuring(functools.partial(_configure, hooks))
    wrap("vllm.v1.engine.core:EngineCore.__init__", lazily=True)(functools.partial(_start, hooks))
    caching = wrap("vllm.v1.worker.gpu_worker:Worker.initialize_from_config", lazily=True)
    caching(functools.partial(_measure_largest_batch, hooks))
    for module in _PLANNERS:
        on_import(module, functools.partial(_keep_estimate, hooks, module))
    _run_one_rank()
    _share_the_card(hooks)


def _configure(hooks: Hooks, create: Callable[[], Any], arguments: Arguments) -> Any:
    given, gpu = arguments["self"], hooks.measurement.gpu
    assert gpu
    if split := next((key for key in _OTHER_SPLITS if getattr(given, key) > 1), None):
        hooks.refuse("vllm_split", key=split, value=getattr(given, split))
    cards = given.tensor_parallel_size
    if hooks.settings.device.count is None and not gpu.show_cards(cards):
        hooks.refuse("missing_card", card=cards - 1, count=cards)
    given.load_format, given.model_loader_extra_config, given.disable_custom_all_reduce = "dummy", {}, True
    config = create()
    config.compilation_config.pass_config.fuse_allreduce_rms = False
    os.environ[_USE_VARIABLE] = getattr(arguments["usage_context"], "name", "")
    if hooks.settings.device.total_bytes == MOST_VIRTUAL_BYTES:
        _describe(hooks, config)
        hooks.refuse("vllm_uncapped")
    return config


def _describe(hooks: Hooks, config: Any) -> dict[str, Any]:
    hooks.figures["vllm"] = {
        "is_server": os.environ.get(_USE_VARIABLE) == "OPENAI_API_SERVER",
        "cards": config.parallel_config.tensor_parallel_size,
        "context": config.model_config.max_model_len,
        "trained_context": config.model_config.get_and_verify_max_len(None),
    }
    if given := next((key for key in _KV_SIZES if getattr(config.cache_config, key)), None):
        hooks.figures["vllm"]["kv_given_by"] = given
    return hooks.figures["vllm"]


def _run_one_rank() -> None:
    """The ranks of tensor parallelism are alike. The first runs in the engine's process."""

    @wrap("vllm.v1.executor.abstract:Executor.get_class", lazily=True)
    def choose_executor(choose: Original, config: Any) -> Any:
        from vllm.v1.executor.uniproc_executor import UniProcExecutor  # pyright: ignore[reportMissingImports]

        chosen = choose(config)
        return chosen if issubclass(chosen, UniProcExecutor) else UniProcExecutor

    def all_ranks(group: Any, *_: Any, **__: Any) -> list[bool]:
        return [True] * torch.distributed.get_world_size(group)

    patch("vllm.distributed.parallel_state:in_the_same_node_as", all_ranks, lazily=True)
    queues = "vllm.distributed.device_communicators.shm_broadcast:MessageQueue.create_from_process_group"
    patch(queues, lambda *_, **__: None, lazily=True)


def _driver_sizes(config: Any) -> dict[str, int]:
    """What the driver's memory on a card grows with."""
    has_graphs = bool(config.compilation_config.cudagraph_mode)
    graph_layers = config.model_config.get_num_layers(config.parallel_config) if has_graphs else 0
    return {"cards": config.parallel_config.tensor_parallel_size, "graph_layers": graph_layers}


def _share_the_card(hooks: Hooks) -> None:
    neighbours, launched = Neighbours(hooks.measurement), []

    def weigh_what_is_left() -> None:
        if launched:
            sizes, allocations = launched[-1]
            if (spare_bytes := neighbours.least_spare_bytes(allocations)) is not None:
                hooks.found("vllm_full_card", spare_bytes=spare_bytes, **sizes)

    hooks.at_end.append(weigh_what_is_left)

    @wrap("vllm.v1.engine.core_client:MPClient.__init__", by_name=["vllm_config"], lazily=True)
    def launch_beside(launch: Callable[[], None], arguments: Arguments) -> None:
        """Of vLLM's cards, the one with least room decides, and only the first runs."""
        cards = range(arguments["vllm_config"].parallel_config.local_world_size)
        neighbours.tell({0: max(map(neighbours.held_bytes, cards))})
        launch()
        neighbours.make_room()
        launched.append((_driver_sizes(arguments["vllm_config"]), neighbours.allocations()))

    @wrap("vllm.v1.utils:shutdown", by_name=["timeout"], lazily=True)
    def leave_time_to_report(end: Callable[[], None], arguments: Arguments) -> None:
        arguments["timeout"] = max(arguments["timeout"] or 0, _REPORT_S)
        end()

    @wrap("vllm.v1.engine.core_client:BackgroundResources.__call__", lazily=True)
    def end_then_take_back(end: Original, resources: Any) -> None:
        end(resources)
        if threading.main_thread().is_alive():  # or the script is over, and its figures should stay
            weigh_what_is_left()
            neighbours.make_room()


def _keep_estimate(hooks: Hooks, module: str) -> None:
    def estimate_and_keep(estimate: Original, *args: Any, **kwargs: Any) -> int:
        hooks.figures["vllm"]["longest_context"] = longest = estimate(*args, **kwargs)
        return longest

    if exists(f"{module}:{_ESTIMATE}"):
        wrap(f"{module}:{_ESTIMATE}")(estimate_and_keep)


def _measure_largest_batch(hooks: Hooks, make_cache: Original, worker: Any, *args: Any, **kwargs: Any) -> None:
    """vLLM does so only to size its cache: not if it is told the bytes, nor for an encoder, which has none."""
    if (working_bytes := getattr(worker, "peak_activation_memory", None)) is None:
        torch.cuda.reset_peak_memory_stats()
        worker.model_runner.profile_run()
        working_bytes = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    hooks.figures["vllm"]["working_bytes"] = working_bytes
    make_cache(worker, *args, **kwargs)


def _compile_anew() -> None:
    """Compiling takes memory that vLLM keeps from its KV, so a graph from an earlier trial would leave it more."""
    import torch._functorch.config
    import torch._inductor.config

    torch._inductor.config.fx_graph_cache = False
    torch._functorch.config.enable_autograd_cache = False


def _start(hooks: Hooks, start: Original, engine: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
    if os.environ["VLLM_DISABLE_COMPILE_CACHE"] != "0":
        _compile_anew()
    hooks.found("vllm_graphs")
    hooks.found("vllm_sampler")
    if not hooks.settings.own_fraction:
        hooks.found("vllm_ignores_budget")
    # With `PeakTracker`, vLLM no longer counts what compiling takes as activations.
    if vllm_config.compilation_config.mode and not exists("vllm.utils.mem_utils:PeakTracker"):
        hooks.found("vllm_first_start")
    hooks.settings_are_the_jobs, figures = False, _describe(hooks, vllm_config)
    figures["starts"] = False
    hooks.measurement.kinds_at_the_end = dict  # vLLM hides its objects from the collector, so stacks must tell
    if vllm_config.parallel_config.distributed_executor_backend != "external_launcher":
        hooks.measurement.capture.ranks_to_run = []
    try:
        start(engine, vllm_config, *args, **kwargs)
    except Exception as error:  # its process would only print it
        traceback.print_exception(error)
        if isinstance(error, torch.OutOfMemoryError) or str(error).startswith(_LACKS_MEMORY):
            lack = torch.OutOfMemoryError(f"vLLM does not start. {error}")
            hooks.fail(lack.with_traceback(error.__traceback__))
        hooks.fail(error)
    hooks.settings_are_the_jobs = type(engine).__name__ == "EngineCore"  # and not a process that is all the engine's
    figures["starts"] = True
    _report(hooks, vllm_config, engine.model_executor.driver_worker.worker, engine.scheduler.kv_cache_config)
    if hooks.settings_are_the_jobs:
        hooks.at_end.append(functools.partial(_weigh_own_process, hooks, _driver_sizes(vllm_config)))


def _weigh_own_process(hooks: Hooks, sizes: dict[str, int]) -> None:
    """For an engine in the script's process, as in TRL's colocate mode. Their tensors have one peak."""
    card, figures = hooks.measurement.fullest(), hooks.figures["vllm"]
    held_bytes = card.stats().peak_live_bytes + (figures["kv_bytes"] if figures.get("maps_kv") else 0)
    hooks.found("vllm_full_card", spare_bytes=card.room.card_bytes - held_bytes, **sizes)


def _report(hooks: Hooks, config: Any, worker: Any, cache: Any) -> None:
    figures = hooks.figures["vllm"]
    fills_its_share = bool(cache.kv_cache_groups) and "kv_given_by" not in figures
    _hold(hooks, config, worker, fills_its_share)
    figures.pop("longest_context", None)
    figures.update(context=config.model_config.max_model_len, weight_bytes=int(worker.model_runner.model_memory_usage))
    if not cache.kv_cache_groups:  # an encoder has no cache
        return
    if (tokens := getattr(config.cache_config, "kv_cache_size_tokens", None)) is None:
        hooks.found("vllm_no_size")
        return
    hooks.figures["kv_cache_tokens"] = tokens
    mapped = getattr(worker.model_runner, "extensible_kv_cache", None)
    tensors = worker.model_runner.kv_cache_config.kv_cache_tensors  # all view one buffer, and have its size
    planned_bytes = worker.available_kv_cache_memory_bytes if fills_its_share else tensors[0].size
    figures.update(kv_bytes=mapped.physical_bytes if mapped else planned_bytes, maps_kv=mapped is not None)
    if fills_its_share:
        sizes = {key: figures[key] for key in ("context", "kv_bytes")}
        hooks.found("vllm_near", tokens=tokens, **sizes, **_driver_sizes(config))


def _hold(hooks: Hooks, config: Any, worker: Any, fills_its_share: bool) -> None:
    """Takes off the cards what vLLM holds during its largest batch."""
    neighbours, card, figures = Neighbours(hooks.measurement), worker.device.index, hooks.figures["vllm"]
    if not fills_its_share:
        torch.cuda.empty_cache()  # the batch can use what is only cached
    idle_bytes, (spare_bytes, _) = neighbours.held_bytes(card), torch.cuda.mem_get_info(card)
    held_bytes: int = idle_bytes + min(figures["working_bytes"], spare_bytes)
    if fills_its_share:
        held_bytes = min(held_bytes, max(idle_bytes, worker.init_snapshot.cuda_memory + worker.requested_memory))
    else:
        sizes = _driver_sizes(config)
        hooks.found("vllm_full_card", spare_bytes=spare_bytes, batch_bytes=figures["working_bytes"], **sizes)
    figures["held_bytes"] = held_bytes
    neighbours.tell(dict.fromkeys(range(card, card + config.parallel_config.local_world_size), held_bytes))
