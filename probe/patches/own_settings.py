"""A script's own allocator settings and memory fraction. They hold unless a key overrides them, and a note says so."""

from __future__ import annotations

import inspect
import os
from typing import Any

from ...allocators import Allocator, Pluggable
from ...allocators.caching import SETTINGS_VARIABLES, Caching, set_torch_options
from ...allocators.core import core
from ...allocators.expandable import Expandable
from ...allocators.malloc_async import MallocAsync
from ...devices.patching import Original, patch, wrap
from ...devices.torch_names import current
from ...traces.torch_history import options_in
from ..hooks import Hooks


class AllocatorSettings:
    """Made before torch is imported, since PyTorch picks its backend then."""

    def __init__(self, allocator: Allocator, hooks: Hooks) -> None:
        self.allocator, self._hooks, self._settings = allocator, hooks, hooks.settings
        self._scripts_own = hooks.settings.own_allocator
        self._installing = False
        if not self._scripts_own:
            self._note_overridden_variables()
            set_torch_options(allocator.torch_options())

    def watch_torch(self) -> None:
        """A script can also change the settings by a call."""

        @wrap("torch._C:_accelerator_setAllocatorSettings")
        def set_settings(apply: Original, settings: str) -> None:
            if self._installing:
                apply(settings)
            elif self._scripts_own:
                apply(settings)
                self._note("settings_followed", settings=settings or "its defaults")
            else:
                self._note("settings_overridden", allocator=self._settings.allocator, settings=settings)

    def prepare(self) -> None:
        """CUDA is about to start."""
        if self._scripts_own:
            return
        self._note_overridden_variables()
        self._installing = True
        self.allocator.prepare(self._settings.device)
        self._installing = False

    def open(self) -> Allocator:
        """CUDA has started. Returns the allocator that is running."""
        import torch

        configured_fraction = 1.0
        if self._scripts_own:
            self.allocator = self._as_configured()
            self.allocator.check(self._settings.device)
            if read_fraction := current("torch._C:_cuda_getMemoryFraction"):
                configured_fraction = read_fraction(torch.cuda.current_device())
        self.allocator.usual_fraction = configured_fraction if self._settings.own_fraction else 1.0
        self.allocator.open(self._settings.device, self._settings.budget_bytes)
        patch("torch._C:_cuda_setMemoryFraction", self._set_fraction)
        if configured_fraction < 1:
            self._set_fraction(configured_fraction, self.allocator.card())
        self._hooks.at_end.append(self._refuse_what_it_could_not_do)
        return self.allocator

    def _refuse_what_it_could_not_do(self) -> None:
        """The job may have caught the error, or met it on a thread that only prints it."""
        for each in self.allocator.cards():
            if isinstance(each, Pluggable) and each.has_refused_a_card:
                self._hooks.refuse("plug_in_on_cards", allocator=self._settings.allocator)
            if isinstance(each, Pluggable) and each.has_refused_to_share():
                self._hooks.refuse("shares_tensors", allocator=self._settings.allocator)
            if isinstance(each, Pluggable) and each.has_passed_its_cap():
                self._hooks.refuse("pool_with_allocator", allocator=self._settings.allocator)
            if each.stats().peak_live_bytes + each.device.context_bytes > self._settings.budget_bytes:
                self._hooks.found("late_cap", card=each.card())

    def _as_configured(self) -> Allocator:
        import torch

        if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1":
            self._hooks.refuse("no_caching")
        backend, options = torch.cuda.get_allocator_backend(), {}
        if core().overlay_is_on():
            self._hooks.refuse("own_pluggable")
        elif backend == "native":
            snapshot: Any = inspect.unwrap(torch.cuda.memory._snapshot)()
            settings = snapshot["allocator_settings"]
            kind, options = Expandable if settings["expandable_segments"] else Caching, options_in(settings)
        elif backend == "cudaMallocAsync":
            kind = MallocAsync
        else:
            self._hooks.refuse("own_pluggable")
        for variable in SETTINGS_VARIABLES:
            if value := os.environ.get(variable):
                self._note("variable_followed", variable=variable, value=value)
        self._hooks.figures["allocator_options"] = options
        return kind(**options)

    def _set_fraction(self, fraction: float, card: int) -> None:
        if not self._hooks.settings_are_the_jobs:  # vLLM leaves PyTorch what is left of the card anyway
            return
        if not self._settings.own_fraction:
            self._note("fraction_overridden", fraction=fraction)
        elif (served := self.allocator.on_card(card)).follow_fraction(fraction):
            self._note("fraction_followed", fraction=fraction, cap_bytes=served.room.cap_bytes)
        else:
            self._hooks.found("late_fraction", fraction=fraction, allocator=self.allocator.name)

    def _note_overridden_variables(self) -> None:
        for variable in SETTINGS_VARIABLES:
            value = os.environ.get(variable)
            if value and value != self.allocator.torch_options():
                self._note("variable_overridden", allocator=self._settings.allocator, variable=variable, value=value)

    def _note(self, code: str, **data: Any) -> None:
        if self._settings.measured and self._hooks.settings_are_the_jobs:
            self._hooks.found(code, **data)
