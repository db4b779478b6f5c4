"""Adapts the libraries that load, quantize and serve a model, so that a job with shapes only needs no weights."""

from __future__ import annotations

import functools
import importlib

from ..hooks import Hooks
from ..values.host_values import HostValues
from ..values.operators import active_modes
from ..values.source_lines import caller, shortened, users_line
from .lazy_weights import LazyWeights
from .quantized import report_managed_memory, report_outliers
from .wrapping import once_imported

# A library's module, and the module here that adapts it once the job has imported it.
_ADAPTERS = {
    "transformers.modeling_utils": "transformers_models",
    "diffusers.models.modeling_utils": "diffusers_models",
    "diffusers.pipelines.pipeline_utils": "diffusers_pipelines",
    "vllm.envs": "vllm_start",
}


def install(hooks: Hooks) -> None:
    if not hooks.session.gpu or hooks.session.spec.real_numbers:
        return
    host_values = next(mode for mode in active_modes() if isinstance(mode, HostValues))
    LazyWeights(host_values, functools.partial(_note_invented_read, hooks, set()))
    for library, adapter in _ADAPTERS.items():
        once_imported(library, functools.partial(_adapt, adapter, hooks))
    hooks.at_end.append(functools.partial(report_managed_memory, hooks))
    hooks.at_end.append(functools.partial(report_outliers, host_values, hooks.session.result))


def _adapt(adapter: str, hooks: Hooks) -> None:
    importlib.import_module(f".{adapter}", __name__).install(hooks)


def _note_invented_read(hooks: Hooks, noted: set[str]) -> None:
    if not noted:
        noted.add(line := shortened(users_line() or caller()))
        hooks.inexact(f"the CPU computed with weights that were not loaded, first at {line}: they were random numbers")
