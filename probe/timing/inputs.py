"""Watches what a job feeds its models: the batches of its loaders, and the calls of modules that no module made."""

from __future__ import annotations

import itertools
import operator
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...devices.patching import Original, patch, wrap
from ...devices.virtual import VirtualGPU
from ..leaping.sizes import Shape, parts_of
from ..values.host_values import host_values

_PARTS_SEARCHED = 8


class Input(NamedTuple):
    source: int  # the id of a module or of a dataset
    shape: Shape  # of its main tensor. Empty if it has none
    learns: bool = False  # autograd recorded the call
    batch_size: int | None = None  # None for a call, and 0 for a loader that does not say
    readers: int = 1  # the ranks among which a loader shares its data out


def _main_shape(values: Any) -> Shape:
    """Of the first tensor that looks like a batch. A vector of floats is more likely one sample, or a time step."""
    tensors = [each for each in itertools.islice(parts_of(values), _PARTS_SEARCHED) if isinstance(each, torch.Tensor)]
    plain = [each for each in tensors if not each.is_nested]
    batches = [each for each in plain if each.ndim > 1] or [each for each in plain if not each.is_floating_point()]
    return tuple(batches[0].shape) if batches else ()


def _is_at_its_end(iterator: Any) -> bool:
    """Whether a loader has just given its last batch, which may be short. Its own count misses leaps."""
    epoch = getattr(iterator, "alloclab_epoch", None)
    return (epoch.position + 1 if epoch else iterator._num_yielded) >= operator.length_hint(iterator, sys.maxsize)


class _Thread(threading.local):
    is_in_a_model = False


class Inputs:
    """`listener` gets each input, and what `clock` read when the job began to work on it."""

    def __init__(self, gpu: VirtualGPU, clock: Callable[[], Any], listener: Callable[[Input, Any], None]) -> None:
        self._counters, self._clock, self._listener = gpu.counters, clock, listener
        self._thread = _Thread()
        self._sharing: dict[tuple[int, ...], bool] = {}  # by the ranks of a group: whether they add up activations
        self._pipeline_ranks = 1
        self._watch_calls()
        wrap("torch.nn.parallel.data_parallel:parallel_apply")(self._apply_as_parts)
        wrap("torch.utils.data.dataloader:_BaseDataLoaderIter.__next__")(self._fetch_then_tell)
        if values := host_values():
            values.collectives.observers.append(self._see_collective)

    def _watch_calls(self) -> None:
        call, thread, is_compiling = torch.nn.Module.__call__, self._thread, torch.compiler.is_compiling

        def __call__(module: Any, /, *args: Any, **kwargs: Any) -> Any:  # `wrap` would add two frames for each module
            if is_compiling() or thread.is_in_a_model or torch._C._current_autograd_node() is not None:
                return call(module, *args, **kwargs)
            given = Input(id(module), _main_shape((args, kwargs)), torch.is_grad_enabled())
            launches, began = self._counters.launches, self._clock()
            thread.is_in_a_model = True
            try:
                return call(module, *args, **kwargs)
            finally:
                thread.is_in_a_model = False
                if self._counters.launches != launches:  # a dataset's transforms are modules too
                    self._listener(given, began)

        patch("torch.nn:Module.__call__", __call__)

    def _apply_as_parts(self, apply: Original, replicas: list[Any], *args: Any, **kwargs: Any) -> Any:
        """DataParallel calls each replica on a thread of its own, with a part of the batch that it was given."""
        before, _Thread.is_in_a_model = _Thread.is_in_a_model, True
        try:
            return apply(replicas, *args, **kwargs)
        finally:
            _Thread.is_in_a_model = before

    def _fetch_then_tell(self, fetch: Original, iterator: Any) -> Any:
        batch, sampler = fetch(iterator), iterator._index_sampler
        shares = getattr(sampler, "num_processes", 1)  # Accelerate's
        readers = max(shares, getattr(getattr(sampler, "sampler", sampler), "num_replicas", 1))
        size = (iterator._auto_collation and getattr(sampler, "batch_size", 0)) or 0
        size //= shares if getattr(sampler, "split_batches", False) else 1
        shape = _main_shape(batch)
        if shape and size not in shape[:2] and shape[0] < size and _is_at_its_end(iterator):
            size = shape[0]
        self._listener(Input(id(iterator._dataset), shape, False, size, readers), self._clock())
        return batch

    def _see_collective(self, call: Any) -> None:
        """Data parallelism sums only gradients. Ranks that sum activations, or pass them on, work on one batch."""
        if call.kind in ("send", "recv") and not self._thread.is_in_a_model:
            self._pipeline_ranks = call.group.size()
        elif call.kind in ("all_reduce", "reduce_scatter"):
            ranks = tuple(torch.distributed.get_process_group_ranks(call.group))
            is_activation = self._thread.is_in_a_model and len(_main_shape(call.inputs)) > 1
            self._sharing[ranks] = self._sharing.get(ranks, False) or is_activation

    def replicas(self, world_size: int) -> int:
        """How many different batches the ranks work on at once."""
        if self._pipeline_ranks == world_size:  # stages send through the default group, whose size tells nothing
            others = (len(ranks) for ranks, shares in self._sharing.items() if not shares)
            return max((size for size in others if size < world_size), default=1)
        tensor_ranks = max((len(ranks) for ranks, shares in self._sharing.items() if shares), default=1)
        return max(world_size // (tensor_ranks * self._pipeline_ranks), 1)
