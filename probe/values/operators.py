"""What the dispatch modes need to know about an ATen operator and its arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack, _pop_mode, _push_mode

from ...devices.torch_names import current
from ..untraced import untraced

_BOOKKEEPING = {"record_stream", "is_pinned", "set_", "resize_", "_unsafe_view", "is_same_size", "lift_fresh"}
_ALLOCATE = ("aten::empty", "aten::new_empty")
_SEQUENCES, _CONTAINERS = (list, tuple), (list, tuple, dict)
_TRACING_MODES = tuple(getattr(torch._C._TorchDispatchModeKey, key) for key in ("FAKE", "PROXY", "FUNCTIONAL"))
_RUN_UNDER_A_MODE = ("flex_attention", "flex_attention_backward")  # most higher-order operators assert that none is on


def _is_a_view(operator: Any) -> bool:
    name = operator._schema.name.partition("::")[2]
    changes_shape_only = torch.Tag.inplace_view in operator.tags
    return operator.is_view or changes_shape_only or name in _BOOKKEEPING or name.startswith("unsafe_split")


def _is_composite(operator: Any) -> bool:
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    if operator.namespace != "aten" or not torch._C._dispatch_has_kernel(operator.name()):
        return False
    return has_kernel("CompositeImplicitAutograd") and not has_kernel("CUDA")


def _route_of(operator: Any) -> str:
    """It is kept on the operator, whose hash is too slow for a cache that every call would ask."""
    if isinstance(operator, torch._ops.HigherOrderOperator):
        return "higher order"
    if _is_composite(operator):
        operator.alloclab_route = "composite"
    elif operator._schema.name.startswith(_ALLOCATE):
        operator.alloclab_route = "allocate"
    else:
        operator.alloclab_route = "view" if _is_a_view(operator) else "run"
    return operator.alloclab_route


def _is_tracing() -> bool:
    """Whether operators are only being traced, as when DTensor works out a sharding, or torch.export a graph."""
    return any(map(torch._C._get_dispatch_mode, _TRACING_MODES))


def _wraps_tensors(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


class OperatorMode(TorchDispatchMode):
    """Calls `run` for each operator that has a kernel of its own and moves data between plain tensors."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Dynamo then compiles as if the mode were not there, and the compiled code runs under it."""
        return True

    @classmethod
    def is_infra_mode(cls) -> bool:
        """The same, for the releases that have no such method."""
        return not hasattr(TorchDispatchMode, "ignore_compile_internals")

    def run_unseen(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """For a higher-order operator whose parts cannot run under a mode."""
        return operator(*args, **kwargs)

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def allocated(self, outputs: Any) -> Any:
        """Sees, and returns, the result of an operator that only allocates."""
        return outputs

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """PyTorch's wrapper would import Dynamo inside the first operator. That takes seconds, and leaves reference
        cycles that hold the caller's frames, and so its tensors."""
        return False

    @contextmanager
    def on_this_thread(self) -> Iterator[None]:
        """Adds a mode that is entered elsewhere to this thread's stack. `with self` would race on global flags."""
        _push_mode(self)
        try:
            yield
        finally:
            _pop_mode()

    def __exit__(self, *exception: Any) -> None:
        if self not in active_modes():  # a signal's handler can run inside an operator, when the mode is off the stack
            _push_mode(self)
        super().__exit__(*exception)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_tracing():
            return func(*args, **kwargs)
        if types and any(map(_wraps_tensors, types)):
            return NotImplemented  # a subclass such as DTensor goes first, and we see what it does to plain tensors
        route = getattr(func, "alloclab_route", None) or _route_of(func)
        if route == "run":
            return untraced(self.run, func, args, kwargs)
        if route == "view":
            return func._op(*args, **kwargs)
        if route == "allocate":
            return self.allocated(func._op(*args, **kwargs))
        if route == "higher order":
            return self._run_higher_order(func, args, kwargs)
        _push_mode(self)  # inference mode hands composite ones over whole, and their parts are what allocates
        try:
            return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        finally:
            _pop_mode()

    def _run_higher_order(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator.name() == "cond":
            condition, if_true, if_false, operands = args
            with self.on_this_thread():
                return if_true(*operands) if condition else if_false(*operands)
        if operator.name() in _RUN_UNDER_A_MODE:
            with self.on_this_thread():
                return operator.py_kernels[torch._C.DispatchKey.CompositeExplicitAutograd](*args, **kwargs)
        return self.run_unseen(operator, args, kwargs)


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Dynamo compiles neither the function nor what it calls. Unlike `torch.compiler.disable`, it imports nothing."""
    if set_strategy := current("torch._C:_dynamo.eval_frame.set_code_exec_strategy"):
        frames = current("torch._C:_dynamo.eval_frame")
        set_strategy(function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP))


hide_from_dynamo(OperatorMode.__torch_dispatch__)  # operators run eagerly at a graph break, while Dynamo watches


def active_modes() -> list[OperatorMode]:
    """The modes that this thread runs under, outermost first."""
    return [mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, OperatorMode)]


@contextmanager
def on_this_thread(modes: list[OperatorMode]) -> Iterator[None]:
    """Adds those that it does not run under yet."""
    with ExitStack() as stack:
        for mode in modes:
            if mode not in active_modes():
                stack.enter_context(mode.on_this_thread())
        yield


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, _SEQUENCES):
        return []
    found = []
    for item in value:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, _CONTAINERS):
            found += tensors_in(item)
    return found


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    return [map_tensors(function, item) for item in value] if isinstance(value, _SEQUENCES) else value


@functools.cache
def _written_arguments(operator: Any) -> list[tuple[int, str]]:
    arguments = enumerate(operator._schema.arguments)
    return [(position, each.name) for position, each in arguments if each.alias_info and each.alias_info.is_write]


def written_by(operator: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """The arguments that the operator changes."""
    written = _written_arguments(operator)
    return tensors_in([args[position] if position < len(args) else kwargs.get(name) for position, name in written])
