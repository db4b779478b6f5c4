"""Finds what checkpointed blocks change by running twice. The second time is inside the backward pass."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...devices.patching import Original, wrap
from ..values.host_values import host_values
from ..values.value_store import Writes
from .job import Use, class_of, is_wrapper

# Their schemas do not declare that they update the running statistics, which are the arguments before `training`.
_BATCH_NORMS = ("aten::native_batch_norm", "aten::cudnn_batch_norm")
_RUNNING_MEAN, _TRAINING = 3, 5


class SideEffects:
    """Compares the blocks' state, and the generators that `checkpoint` does not rewind, around each backward pass."""

    def __init__(self, use: Use) -> None:
        self._use, self._is_in_backward = use, False
        self.parts: list[nn.Module] = []
        wrap("torch.autograd:_engine_run_backward")(self._run_and_compare)
        if values := host_values():
            for name in _BATCH_NORMS:
                values.before[name].append(self._see_batch_norm)

    def _run_and_compare(self, run_backward: Original, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_backward or not self._use.has_changed:
            return run_backward(*args, **kwargs)
        modules = [module for part in self.parts for module in part.modules() if not is_wrapper(module)]
        state, draws, writes = _state_of(modules), _draws_of(modules), Writes()
        self._is_in_backward = True
        try:
            with writes.noting():
                value = run_backward(*args, **kwargs)
        finally:
            self._is_in_backward = False
        was_written = any(id(each.untyped_storage()) in writes.storages for each in _kept_tensors(modules))
        if was_written or _state_of(modules) != state:
            self._use.fields["updates_statistics"] = True
        if _draws_of(modules) != draws:
            self._use.fields["draws_again"] = True
        return value

    def _see_batch_norm(self, _operator: Any, args: Any, _kwargs: Any) -> None:
        if self._is_in_backward and args[_RUNNING_MEAN] is not None and args[_TRAINING]:
            self._use.fields["updates_statistics"] = True


def _kept_tensors(modules: list[nn.Module]) -> Iterator[Tensor]:
    """Those that no optimizer changes. Sharding moves parameters about, so in a rank only buffers count."""
    is_a_rank = torch.distributed.is_available() and torch.distributed.is_initialized()
    for module in modules:
        tensors: list[Any] = [*module._buffers.values()]
        if not is_a_rank:
            tensors += [*module._parameters.values(), *vars(module).values()]
        for each in tensors:
            if type(each) in (Tensor, nn.Parameter) and each.layout == torch.strided and not each.requires_grad:
                yield each


def _state_of(modules: list[nn.Module]) -> list[Any]:
    """Shows a tensor that was replaced, and a counter that moved."""
    numbers = [repr(each) for module in modules for each in vars(module).values() if type(each) in (int, float)]
    return [*numbers, *(each.data_ptr() for each in _kept_tensors(modules))]


def _draws_of(modules: list[nn.Module]) -> list[Any]:
    """The state of Python's and NumPy's own generators, and of those in the blocks or in their source files."""
    numpy = sys.modules.get("numpy.random")
    files = {sys.modules.get(class_of(module).__module__) for module in modules} - {None}
    states: list[Any] = [random.getstate(), numpy and _as_bytes(numpy.get_state())]
    for each in (value for owner in (*modules, *sorted(files, key=id)) for value in list(vars(owner).values())):
        kind = type(each)
        if kind is random.Random:
            states.append(each.getstate())
        elif kind is torch.Generator:
            states.append(each.get_state().tolist())
        elif numpy and kind is numpy.RandomState:
            states.append(_as_bytes(each.get_state()))
        elif numpy and kind is numpy.Generator:
            states.append(repr(each.bit_generator.state))
    return states


def _as_bytes(state: tuple[Any, ...]) -> tuple[Any, ...]:
    return state[1].tobytes(), *state[2:]
