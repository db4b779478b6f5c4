"""Adapts the libraries that load, quantize and serve a model, so that a job with shapes only needs no weights."""

from __future__ import annotations

import ctypes
import functools
import importlib
import sys

from ..hooks import Hooks
from ..torch_import import once_imported
from ..values.host_values import host_values
from ..values.source_lines import caller, shortened, users_line
from .lazy_weights import LazyWeights

# A library's module, and the module here that adapts it once the job has imported it.
_ADAPTERS = (
    ("transformers.modeling_utils", "transformers_models"),
    ("transformers.modeling_utils", "flash_attention"),
    ("diffusers.models.modeling_utils", "diffusers_models"),
    ("diffusers.pipelines.pipeline_utils", "diffusers_pipelines"),
    ("torchvision.models.detection._utils", "detectors"),
    ("vllm.envs", "vllm_start"),
)


def install(hooks: Hooks) -> None:
    if not (values := host_values()):
        return
    LazyWeights(values, functools.partial(_note_invented_read, hooks, set()))
    for library, adapter in _ADAPTERS:
        once_imported(library, functools.partial(_adapt, adapter, hooks))
    hooks.at_end.append(functools.partial(_record_managed_memory, hooks))


def _adapt(adapter: str, hooks: Hooks) -> None:
    if adapter == "transformers_models" and sys.modules["transformers"].__version__.startswith("4."):
        adapter = "transformers_4"
    importlib.import_module(f".{adapter}", __name__).install(hooks)


def _note_invented_read(hooks: Hooks, noted: set[str]) -> None:
    if not noted:
        noted.add(line := shortened(users_line() or caller()))
        hooks.found("invented_weights", line=line)


def _record_managed_memory(hooks: Hooks) -> None:
    """Paged optimizers keep their state there."""
    gpu = hooks.measurement.gpu
    assert gpu is not None
    gpu.library.vgpu_peak_managed_bytes.restype = ctypes.c_uint64
    if size_bytes := gpu.library.vgpu_peak_managed_bytes():
        hooks.found(
            "managed_memory", size_bytes=size_bytes, room_bytes=gpu.device.total_bytes - gpu.device.context_bytes
        )
