"""Follows a model that runs on the meta device: which tensors each module reads, and how much memory is live."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Path = tuple[nn.Module, ...]  # the modules that are running, from the outermost


def storage_of(tensor: Tensor) -> int:
    """The same for a tensor and its views, while any of them lives."""
    return tensor.untyped_storage()._cdata


class Watch(TorchDispatchMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.called: list[tuple[nn.Module, tuple[Any, ...]]] = []  # in order, with the dtypes of their arguments
        self.live_bytes = self.peak_bytes = 0
        self._path: list[nn.Module] = []
        self._followed: dict[int, Tensor] = {}  # by storage, and kept so that no other gets its number
        self._readers: defaultdict[int, set[Path]] = defaultdict(set)
        self._live: set[int] = set()
        self._is_paused = False
        for module in model.modules():
            module.register_forward_pre_hook(self._enter)
            module.register_forward_hook(self._leave)

    def _enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        self._path.append(module)
        self.called.append((module, tuple(getattr(each, "dtype", None) for each in args)))

    def _leave(self, *_: object) -> None:
        self._path.pop()

    def follow(self, tensor: Tensor) -> None:
        """From now on."""
        self._followed[storage_of(tensor)] = tensor
        self._readers.pop(storage_of(tensor), None)

    def readers_of(self, tensor: Tensor) -> set[Path]:
        return self._readers.get(storage_of(tensor), set())

    def has_made(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._live

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For work that our own code will do in another way. Only its reads of weights count."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype, device="cpu").item()
        outputs = operator(*args, **(kwargs or {}))
        if operator.is_view:
            return outputs
        sources = args[1:] if operator is torch.ops.aten.copy_.default else (args, kwargs)
        for key in (storage_of(each) for each in tree_leaves(sources) if isinstance(each, Tensor)):
            if key in self._followed and (isinstance(self._followed[key], nn.Parameter) or not self._is_paused):
                self._readers[key].add(tuple(self._path))
        if not (self._is_paused or operator._schema.is_mutable):
            for tensor in (each for each in tree_leaves(outputs) if isinstance(each, Tensor)):
                self._count(tensor.untyped_storage())
        return outputs

    def _count(self, storage: torch.UntypedStorage) -> None:
        if (key := storage._cdata) not in self._live and key not in self._followed:
            self._live.add(key)
            self.live_bytes += storage.nbytes()
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)
            weakref.finalize(storage, self._release, key, storage.nbytes())

    def _release(self, key: int, size_bytes: int) -> None:
        self._live.remove(key)
        self.live_bytes -= size_bytes
