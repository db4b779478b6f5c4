"""Leaves signs in the trace of what a stack alone does not show. trials/cures/causes.py reads them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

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


def _mark_operators() -> None:
    softmax = torch.ops.aten._safe_softmax.default  # which only attention's math kernel calls

    def marked(run: Call) -> Call:
        def run_marked(operator: Any, args: Any, kwargs: Any) -> Any:
            call = functools.partial(math_attention, run) if operator is softmax else run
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
