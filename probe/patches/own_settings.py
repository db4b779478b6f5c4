"""A script's own allocator settings and memory fraction. They hold unless a key overrides them, and a note says so."""

from __future__ import annotations

import os
from typing import Any

from ...allocators import Allocator, load_backend
from ...allocators.caching import SETTINGS_VARIABLES, set_torch_options
from ...devices.presets import preset
from ...devices.torch_names import current, patch
from ...devices.units import format_bytes
from ...traces.formats.snapshot import options_in
from ...trials.errors import Unsupported
from ...trials.records.options import ScriptOptions
from ...trials.records.result import Result, add_doubt
from ...trials.records.spec import TrialSpec


class AllocatorSettings:
    """Made before torch is imported, since PyTorch picks its backend then."""

    def __init__(self, allocator: Allocator, spec: TrialSpec, result: Result) -> None:
        self._allocator, self._spec, self._result = allocator, spec, result
        self._options = spec.options_as(ScriptOptions)
        self._scripts_own = self._options.own_allocator
        self._installing = False
        if not self._scripts_own:
            self._note_overridden_variables()
            set_torch_options(allocator.torch_options())

    def watch_torch(self) -> None:
        """A script can also change the settings by a call."""
        apply = current("torch._C:_accelerator_setAllocatorSettings")

        def set_settings(settings: str) -> None:
            if self._installing:
                apply(settings)
            elif self._scripts_own:
                apply(settings)
                self._note(f"the script set PyTorch's allocator to {settings or 'its defaults'}")
            else:
                self._note(f"allocator={self._spec.allocator.name} overrides the script's own setting {settings}")

        patch("torch._C:_accelerator_setAllocatorSettings", set_settings)

    def prepare(self) -> None:
        """CUDA is about to start."""
        if self._scripts_own:
            return
        self._note_overridden_variables()
        self._installing = True
        self._allocator.prepare(self._spec.device)
        self._installing = False

    def open(self) -> Allocator:
        """CUDA has started. Returns the allocator that is running."""
        import torch

        native: Any = torch._C
        configured_fraction = 1.0
        if self._scripts_own:
            self._allocator = self._as_configured()
            self._allocator.check(self._spec.device)
            configured_fraction = native._cuda_getMemoryFraction(torch.cuda.current_device())
        self._allocator.open(self._spec.device, self._spec.budget_bytes or self._spec.device.total_bytes)
        patch("torch._C:_cuda_setMemoryFraction", lambda fraction, _device: self._set_fraction(fraction))
        if configured_fraction < 1:
            self._set_fraction(configured_fraction)
        return self._allocator

    def _as_configured(self) -> Allocator:
        import torch

        if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1":
            raise Unsupported("PYTORCH_NO_CUDA_MEMORY_CACHING=1 leaves no allocator to measure: give allocator=caching")
        backend, options = torch.cuda.get_allocator_backend(), {}
        if backend == "native":
            native: Any = torch._C
            settings = native._cuda_memorySnapshot(None)["allocator_settings"]
            name, options = "expandable" if settings["expandable_segments"] else "caching", options_in(settings)
        elif backend == "cudaMallocAsync":
            name = "async"
        else:
            raise Unsupported(
                "the script installs a pluggable allocator of its own, which cannot be measured: "
                "take that out, and choose one with allocator="
            )
        for variable in SETTINGS_VARIABLES:
            if value := os.environ.get(variable):
                self._note(f"the job's own {variable}={value} was followed")
        self._result["allocator_options"] = options
        return load_backend(preset("allocator", name)["backend"])(**options)

    def _set_fraction(self, fraction: float) -> None:
        if not self._options.own_fraction:
            self._note(f"the budget overrides the script's own memory fraction of {fraction:g}")
        elif self._allocator.follow_fraction(fraction):
            cap = format_bytes(self._allocator.room.cap_bytes)
            self._note(f"the script's own memory fraction of {fraction:g} was followed: it caps the allocator at {cap}")
        else:
            add_doubt(
                self._result,
                "late_fraction",
                f"the script set a memory fraction of {fraction:g} after its first tensor, which is too late for "
                f"{self._allocator.name}'s pool: give utilization= instead",
            )

    def _note_overridden_variables(self) -> None:
        for variable in SETTINGS_VARIABLES:
            value = os.environ.get(variable)
            if value and value != self._allocator.torch_options():
                self._note(f"allocator={self._spec.allocator.name} overrides the job's own {variable}={value}")

    def _note(self, text: str) -> None:
        if self._spec.measured and text not in self._result["notes"]:
            self._result["notes"].append(text)
