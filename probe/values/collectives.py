"""Gives a collective's results their values when one rank runs: every other rank is taken to hold what it holds."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import FakeProcessGroup, _create_work_from_future

from . import value_store as values
from .operators import OperatorMode, tensors_in
from .value_store import Certainty, ValueStore, certainty_of

# Each of c10d's operators, by what it does.
_OPERATORS = {
    "all_reduce": ("allreduce_", "allreduce_coalesced_"),
    "reduce": ("reduce_",),
    "all_gather": ("allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"),
    "gather": ("gather_", "gather_into_tensor_"),
    "reduce_scatter": ("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
    "scatter": ("scatter_",),
    "all_to_all": ("alltoall_", "alltoall_base_"),
    "broadcast": ("broadcast_",),
    "send": ("send",),
    "recv": ("recv_", "recv_any_source_"),
    "barrier": ("barrier", "monitored_barrier_"),
}
_KINDS = {name: kind for kind, names in _OPERATORS.items() for name in names}
_IN_PLACE = ("all_reduce", "reduce", "broadcast", "send", "recv", "barrier")
_ONLY_PASS_ON = ("_c10d_functional::wait_tensor", "_c10d_functional::_wrap_tensor_autograd")
_SUM, _PRODUCT, _XOR, _SCALED_SUM = 0, 2, 7, 8  # of ReduceOp. The others leave equal values as they are
_CALLERS = ("torch.distributed.distributed_c10d", "torch.distributed._functional_collectives")

NAMESPACES = ("c10d", "_c10d_functional", "_dtensor")


@dataclass(frozen=True)
class Collective:
    kind: str  # a key of _OPERATORS
    group: torch.distributed.ProcessGroup
    arguments: dict[str, Any]  # by their names in the operator's schema
    outputs: Any  # a tensor, or lists of them, as the operator takes them
    inputs: Any

    @property
    def root(self) -> int | None:
        """The one rank of the group that sends or receives, if there is one."""
        return self.arguments.get("root_rank")


class Collectives:
    def __init__(self, mode: OperatorMode, store: ValueStore) -> None:
        self._mode, self._store = mode, store
        self.observers: list[Callable[[Collective], None]] = []  # called before each runs
        self.deliver: Callable[[Collective], None] = lambda _: None  # after it, gives what a rank that has run sent

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """For an operator of one of `NAMESPACES`."""
        namespace, _, name = operator._schema.name.partition("::")
        if namespace != "c10d":
            return self._run_functional(operator, args, kwargs)
        if name not in _KINDS:
            return operator(*args, **kwargs)
        arguments = dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | kwargs
        group, kind = torch.distributed.ProcessGroup.unbox(arguments["process_group"]), _KINDS[name]
        call = Collective(kind, group, arguments, args[0], args[0] if kind in _IN_PLACE else args[1])
        for observe in self.observers:
            observe(call)
        if name == "monitored_barrier_":  # only gloo has it
            return None
        results = operator(*args, **kwargs)
        self._mirror(call, name)
        self.deliver(call)
        # DDP reads the work's result, which a fake one lacks.
        if name == "allreduce_" and isinstance(group._get_backend(results[0][0].device), FakeProcessGroup):
            return results[0], _finished_work(results[0])
        return results

    def _run_functional(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """These allocate their results and call c10d's own operators, which the mode then sees."""
        key = torch._C.DispatchKey.CompositeExplicitAutograd
        has_parts = torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)
        if not has_parts or operator._schema.name in _ONLY_PASS_ON:
            return operator(*args, **kwargs)
        with self._mode.on_this_thread():
            return operator._op_dk(key, *args, **kwargs)

    def _mirror(self, call: Collective, name: str) -> None:
        outputs, inputs = tensors_in(call.outputs), tensors_in(call.inputs)
        rank, size = call.group.rank(), call.group.size()
        is_root = call.root in (None, rank)
        if call.kind in ("all_reduce", "reduce") and is_root:
            for tensor in outputs:
                self._set(tensor, tensor, lambda own: _reduced(own, call))
        elif call.kind in ("all_gather", "gather") and is_root:
            for index, output in enumerate(outputs):
                self._set(output, inputs[index % len(inputs)], lambda own: own)
        elif call.kind == "reduce_scatter":
            for output, source in zip(
                outputs, call.inputs if name.endswith("coalesced_") else [call.inputs], strict=True
            ):
                self._set(output, _own_part(source, rank, size), lambda own: _reduced(own, call))
        elif call.kind in ("scatter", "all_to_all") and is_root:
            part = _own_part(call.inputs, rank, size, call.arguments.get("input_split_sizes"))
            for output in outputs:
                self._set(output, part, lambda own: own)
        elif call.kind in ("scatter", "recv"):
            for output in outputs:
                values.forget(output)

    def _set(self, target: Tensor, source: Tensor, combine: Callable[[Tensor], Tensor | None]) -> None:
        """Fills the target with copies of what `combine` makes of the source's values."""
        certainty = certainty_of(source)
        if not target.numel():
            return
        is_known = certainty > Certainty.UNKNOWN and source.numel() and target.numel() % source.numel() == 0
        if is_known and self._store.admits(target, certainty) and (value := combine(values.read(source))) is not None:
            copies = value.flatten().repeat(target.numel() // source.numel())
            self._store.write(target.detach(), copies.view(target.shape), certainty)
        else:
            values.forget(target)


def _finished_work(tensors: list[Tensor]) -> Any:
    future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
    future.set_result(tensors)
    return _create_work_from_future(future).boxed()


def _own_part(inputs: Any, rank: int, size: int, splits: list[int] | None = None) -> Tensor:
    """What this rank sends to itself, and so what each other rank sends to it."""
    if not isinstance(inputs, Tensor):
        return tensors_in(inputs)[rank]
    return inputs.split(splits)[rank] if splits else inputs.view(size, inputs.numel() // size)[rank]


def _operation_of(call: Collective) -> int:
    """Earlier releases do not show it to Python, so it is read from the function that was called. C++ only adds."""
    if hasattr(boxed := call.arguments["reduce_op"], "op"):
        return boxed.op()
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") in _CALLERS:
            given = frame.f_locals.get("op", frame.f_locals.get("reduceOp"))
            if isinstance(given, str):
                return int(getattr(torch.distributed.ReduceOp, given.upper()))
            if given is not None:
                return int(getattr(given, "op", given))
    return _SUM


def _reduced(own: Tensor, call: Collective) -> Tensor | None:
    operation, size = _operation_of(call), call.group.size()
    if operation == _SCALED_SUM:
        return None
    if operation == _XOR:
        return own if size % 2 else torch.zeros_like(own)
    if own.dtype == torch.bool or operation not in (_SUM, _PRODUCT):
        return own
    return own * size if operation == _SUM else own**size
