"""Finds which blocks on the card are a job's parameters, gradients and optimizer state."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from ...traces.events import GRADIENTS, OPTIMIZER, PARAMETERS
from ..values.operators import tensors_in


def _with_subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_with_subclasses, kind.__subclasses__()))


def addresses_of(tensor: Any) -> Iterator[int]:
    """A sharded or quantized tensor wraps plain ones."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), torch.Tensor):
                yield from addresses_of(inner)
    elif tensor.layout == torch.strided and torch._C._has_storage(tensor) and not _is_abstract(tensor):
        yield tensor.untyped_storage().data_ptr()


def _is_abstract(tensor: torch.Tensor) -> bool:
    """The compiler's stand-ins for tensors have no memory."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return tensor.is_meta or (not is_plain and torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python))


class Census:
    def __init__(self) -> None:
        self._parameters: list[weakref.ref[torch.Tensor]] = []
        self._optimizers: list[weakref.ref[Optimizer]] = []

    def search(self) -> None:
        """Goes through all of Python's objects, so that it finds frozen and copied models too."""
        tensor_types, optimizer_types = _with_subclasses(torch.Tensor), _with_subclasses(Optimizer)
        wanted = tensor_types | optimizer_types
        found = [each for each in gc.get_objects() if type(each) in wanted]
        self._optimizers = [weakref.ref(each) for each in found if type(each) in optimizer_types]
        self._parameters = [weakref.ref(each) for each in found if isinstance(each, torch.nn.Parameter)]

    def kinds(self) -> dict[int, int]:
        """The address of each block, and its index in KINDS."""
        optimizers = [each for reference in self._optimizers if (each := reference()) is not None]
        parameters = [each for reference in self._parameters if (each := reference()) is not None]
        state = []
        for optimizer in optimizers:
            own = vars(optimizer)  # a wrapper's properties lead to an optimizer that is in the list itself
            state += tensors_in(list(own.get("state", {}).values()))
            parameters += tensors_in([group["params"] for group in own.get("param_groups", ())])
        kinds = {}
        with torch._C.DisableTorchFunction():
            gradients = [each.grad for each in parameters if each.is_leaf and each.grad is not None]
            for kind, tensors in ((OPTIMIZER, state), (GRADIENTS, gradients), (PARAMETERS, parameters)):
                kinds |= {address: kind for tensor in tensors for address in addresses_of(tensor)}
        return kinds
