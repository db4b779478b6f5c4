"""Runs `vllm.LLM(...)` until its KV cache is sized, and ends the job there: its sampler computes nothing here."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ...devices.torch_names import patch
from ..hooks import Hooks
from ..torch_import import once_imported
from .wrapping import Arguments, wrap

_COMBINING_PAYS = "torch._inductor.scheduler:Scheduler.speedup_by_combo_kernel"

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


def install(hooks: Hooks) -> None:
    # What it compiles and tunes here must not reach the user's own caches.
    cache = os.path.join(hooks.settings.cache_folder, "vllm", hooks.settings.device.name)
    os.environ.update(_ENVIRONMENT | dict.fromkeys(_CACHE_VARIABLES, cache))
    once_imported("torch._inductor.scheduler", lambda: patch(_COMBINING_PAYS, lambda *_: True))
    for module, path, wrapper in (
        ("vllm.entrypoints.llm", "LLM.__init__", _start_and_end),
        ("vllm.v1.engine.async_llm", "AsyncLLM.__init__", _refuse_server),
    ):
        once_imported(module, functools.partial(wrap, hooks, module, path, (), functools.partial(wrapper, hooks)))


def _refuse_server(hooks: Hooks, *_: object) -> NoReturn:
    hooks.refuse("vllm_server")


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
