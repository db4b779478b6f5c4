"""Leaves signs in the trace of what a stack alone does not show. trials/cures/causes.py reads them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ...devices.patching import Original, wrap
from ...traces.events import GRADIENTS
from ..hooks import Hooks
from ..measurement import Measurement
from ..values.operators import active_modes
from .census import addresses_of

Call = Callable[..., Any]

_FSDP_1 = ("torch.distributed.fsdp._runtime_utils:_reduce_grad",)
_FSDP_2 = (
    "torch.distributed.fsdp._fully_shard._fsdp_param_group:foreach_reduce",
    "torch.distributed._composable.fsdp._fsdp_param_group:foreach_reduce",  # in torch 2.5
)
_HALVES = (torch.float16, torch.bfloat16)
_MOST_LABELLED = 512  # reductions. Each label takes a little time, and a peak nearly always comes sooner


def install(hooks: Hooks) -> None:
    if hooks.measurement.gpu and not hooks.settings.measured:  # causes are read from the uncapped run's trace
        _mark_operators()
    _label_whole_gradients(hooks.measurement, _FSDP_1, lambda _, handle: [handle.flat_param.grad])
    _label_whole_gradients(hooks.measurement, _FSDP_2, lambda _, gradients, *__: gradients)


def with_graph(run: Call, *args: Any) -> Any:
    """Only its frame matters: autograd records this operator."""
    return run(*args)


def math_attention(run: Call, *args: Any) -> Any:
    """Only its frame matters: attention has no lean kernel here, and builds all its scores."""
    return run(*args)


def first_cast(run: Call, *args: Any) -> Any:
    """Only its frame matters: a weight is cast to 16 bits."""
    return run(*args)


def uncached_cast(run: Call, *args: Any) -> Any:
    """Only its frame matters: an earlier cast of this weight is still live, and autocast's cache is off."""
    return run(*args)


def repeated_cast(run: Call, *args: Any) -> Any:
    """Only its frame matters: an earlier cast of this weight is still live, though autocast's cache is on."""
    return run(*args)


def _casts_a_weight(source: torch.Tensor, dtype: torch.dtype | None) -> bool:
    """A move to the card or from it names a dtype too."""
    return type(source) is torch.nn.Parameter and source.is_cuda and dtype in _HALVES and dtype != source.dtype


def _mark_operators() -> None:
    to_copy, casts = torch.ops.aten._to_copy.default, {}  # the latest of each weight, by its id
    softmax = torch.ops.aten._safe_softmax.default  # which only attention's math kernel calls

    def cast(run: Call, operator: Any, args: Any, kwargs: Any) -> Any:
        again = repeated_cast if torch.is_autocast_cache_enabled() else uncached_cast
        is_first = id(args[0]) not in casts or casts[id(args[0])].expired()
        copy = (first_cast if is_first else again)(run, operator, args, kwargs)
        casts[id(args[0])] = StorageWeakRef(copy.untyped_storage())
        return copy

    def marked(run: Call) -> Call:
        def run_marked(operator: Any, args: Any, kwargs: Any) -> Any:
            call = functools.partial(math_attention, run) if operator is softmax else run
            if operator is to_copy and _casts_a_weight(args[0], kwargs.get("dtype")):
                call = functools.partial(cast, run)
            if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in args):
                return with_graph(call, operator, args, kwargs)
            return call(operator, args, kwargs)

        return run_marked

    for mode in active_modes()[-1:]:
        vars(mode)["run"] = marked(mode.run)


def _label_whole_gradients(measurement: Measurement, names: tuple[str, ...], gradients_in: Call) -> None:
    """They are gone before any step begins, so the census never meets them. `names` are where FSDP shards them."""
    reductions = itertools.count()

    @wrap(*names, lazily=True)
    def label_then_reduce(reduce: Original, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and next(reductions) < _MOST_LABELLED:
            measurement.label({address: GRADIENTS for each in gradients_in(*args) for address in addresses_of(each)})
        return reduce(*args, **kwargs)
