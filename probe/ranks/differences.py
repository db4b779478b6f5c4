"""Signs that the other ranks do not hold what this one holds. Each is a doubt, or a refusal if the job cannot go on."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ...devices.torch_names import current, patch
from ...devices.units import MIB
from ..hooks import Hooks
from ..torch_import import on_import
from ..values.collectives import Collective
from ..values.operators import tensors_in
from ..values.source_lines import caller, shortened, users_line

_MODULES = ("torch.distributed", "torch.distributed.distributed_c10d")
_OBJECT_CALLS = ("broadcast_object_list", "scatter_object_list", "recv_object_list")
_CHECK_PLAN = "torch.distributed.checkpoint.default_planner:_validate_global_plan"

_LARGE_BYTES = MIB  # smaller messages are seeds, flags and metrics
# These send from one rank only to make equal what every rank already holds.
_EQUALIZERS = ("torch.nn.parallel.distributed", "torch.distributed.tensor._api")
_ONE_SIDED = ("broadcast", "scatter", "gather")


def watch_for_differences(hooks: Hooks) -> Callable[[Collective], None]:
    """Returns an observer of collectives."""
    doubted: set[str] = set()

    def doubt(code: str, call: Collective) -> None:
        if code not in doubted:
            doubted.add(code)
            hooks.found(code, line=_line(), rank=dist.get_rank(), collective=call.kind)

    def observe(call: Collective) -> None:
        if call.group.size() == 1:
            return
        if call.kind in ("send", "recv"):
            doubt("ranks_send", call)
        elif call.kind in _ONE_SIDED and _is_large(call) and not _only_equalizes():
            doubt("large_root", call)
        elif _is_uneven(call):
            doubt("uneven_shares", call)

    _answer_object_calls(hooks)
    on_import(_CHECK_PLAN.partition(":")[0], _accept_partial_checkpoints)
    return observe


def _line() -> str:
    return shortened(users_line() or caller())


def _is_large(call: Collective) -> bool:
    return sum(tensor.nbytes for tensor in tensors_in(call.outputs) or tensors_in(call.inputs)) >= _LARGE_BYTES


def _only_equalizes() -> bool:
    return any(frame.f_globals.get("__name__") in _EQUALIZERS for frame, _ in traceback.walk_stack(None))


def _is_uneven(call: Collective) -> bool:
    if call.kind not in ("all_to_all", "all_gather") or not _is_large(call):
        return False
    shares = call.arguments.get("output_split_sizes") or []
    if len(outputs := tensors_in(call.outputs)) == call.group.size() and "output_tensors" in call.arguments:
        shares = [tensor.numel() for tensor in outputs]
    return len(set(shares)) > 1


def _answer_object_calls(hooks: Hooks) -> None:
    broadcast = current("torch.distributed:broadcast_object_list")

    def refuse(*_: Any, **__: Any) -> None:
        hooks.refuse("waits_for_objects", rank=dist.get_rank(), line=_line())

    @functools.wraps(broadcast)
    def broadcast_own(object_list: list[Any], src: int | None = None, group: Any = None, *args: Any, **kw: Any) -> None:
        if _is_source(src, group, kw.get("group_src")):
            broadcast(object_list, src, group, *args, **kw)
        elif any(each is None for each in object_list):
            hooks.found("kept_own_none", rank=dist.get_rank(), line=_line())

    def scatter_own(
        scatter_object_output_list: list[Any],
        scatter_object_input_list: Any = None,
        src: int | None = None,
        group: Any = None,
        group_src: int | None = None,
        **_: Any,
    ) -> None:
        if not _is_source(src, group, group_src):
            refuse()
        scatter_object_output_list[0] = scatter_object_input_list[dist.get_rank(group)]

    for module in _MODULES:
        for call, answer in zip(_OBJECT_CALLS, (broadcast_own, scatter_own, refuse), strict=True):
            patch(f"{module}:{call}", answer)


def _is_source(source: int | None, group: Any, source_in_group: int | None) -> bool:
    return dist.get_rank() == (source or 0) if source_in_group is None else dist.get_rank(group) == source_in_group


def _accept_partial_checkpoints() -> None:
    """The other ranks' plans repeat this one's, so the shards do not cover their tensors. No plan has no faults."""
    from torch.distributed.checkpoint.metadata import Metadata

    check = current(_CHECK_PLAN)
    patch(_CHECK_PLAN, lambda *_: check([], Metadata({})))
