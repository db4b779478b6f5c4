"""`vllm.LLM(...)` runs until its KV cache is sized, and the job ends there: its sampler computes nothing here.

It loads no weights and starts no engine process. A server, or a model that is split over cards, is refused.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ...devices.on_import import on_import
from ...devices.patching import Arguments, patch, wrap
from ..hooks import Hooks
from .parts import Parts

RELEASES = ("vllm 0.36.0",)

_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the engine's figures and errors come back to this process
    "VLLM_NO_USAGE_STATS": "1",  # a rehearsal is no use of vLLM, and its card does not exist
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # it would be built with nvcc, for minutes, and never run
    "FLASHINFER_NO_DOWNLOAD": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
_CACHE_VARIABLES = ("VLLM_CACHE_ROOT", "FLASHINFER_WORKSPACE_BASE", "CUTE_DSL_CACHE_DIR")
_SPLITS = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
# How vLLM's ValueErrors begin when memory is what it lacks.
_LACKS_MEMORY = ("No available memory for the cache", "To serve at least one request", "Free memory on device")


def install(parts: Parts) -> None:
    if parts.shapes_only:
        on_import("vllm.envs", functools.partial(_adapt, parts.hooks))


def _adapt(hooks: Hooks) -> None:
    # What it compiles and tunes here must not reach the user's own caches.
    cache = os.path.join(hooks.settings.cache_folder, "vllm", hooks.settings.device.name)
    os.environ.update(_ENVIRONMENT | dict.fromkeys(_CACHE_VARIABLES, cache))
    # It has Inductor time kernels to decide whether to combine them, and nothing runs.
    patch("torch._inductor.scheduler:Scheduler.speedup_by_combo_kernel", lambda *_: True, lazily=True)
    patch("vllm.v1.engine.async_llm:AsyncLLM.__init__", lambda *_, **__: hooks.refuse("vllm_server"), lazily=True)
    wrap("vllm.entrypoints.llm:LLM.__init__", by_name=[], lazily=True)(functools.partial(_start_and_end, hooks))


def _start_and_end(hooks: Hooks, start: Callable[[], None], arguments: Arguments) -> NoReturn:
    settings = arguments | arguments["kwargs"]
    if split := next((key for key in _SPLITS if settings.get(key, 1) != 1), None):
        hooks.refuse("vllm_split", key=split, value=settings[split])
    if not hooks.settings.measured:
        hooks.refuse("vllm_uncapped")
    if not hooks.settings.own_fraction:
        hooks.found("vllm_ignores_budget")
    arguments["kwargs"]["load_format"] = "dummy"
    hooks.found("vllm_graphs")
    hooks.found("vllm_sampler")
    try:
        start()
    except ValueError as error:
        if str(error).startswith(_LACKS_MEMORY):
            raise torch.OutOfMemoryError(f"vLLM does not start. {error}") from error
        raise
    _report(hooks, arguments["self"].llm_engine.vllm_config)
    hooks.end_early("vllm_stopped")


def _report(hooks: Hooks, config: Any) -> None:
    if (tokens := getattr(config.cache_config, "kv_cache_size_tokens", None)) is None:
        hooks.found("vllm_no_size")
        return
    hooks.figures["kv_cache_tokens"] = tokens
    longest = config.model_config.max_model_len
    hooks.found("vllm_starts", tokens=tokens, requests=tokens / longest, longest=longest)
    if getattr(config.cache_config, "enable_extensible_kv_cache", False):
        hooks.found("vllm_maps_cache")
