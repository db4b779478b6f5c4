"""Calls that receive Python objects. They are PyTorch's own where the sender has run, and otherwise answered here."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ...devices.torch_names import current, patch
from ..hooks import Hooks
from ..values.source_lines import caller, shortened, users_line
from .mail import Mail, route_of

_MODULES = ("torch.distributed", "torch.distributed.distributed_c10d")
Arguments = dict[str, Any]


def answer_object_calls(hooks: Hooks, mail: Mail) -> None:
    def refuse(*_: Any) -> None:
        hooks.refuse("waits_for_objects", rank=dist.get_rank(), line=shortened(users_line() or caller()))

    def keep_own(arguments: Arguments) -> None:
        if any(each is None for each in arguments["object_list"]):
            hooks.found("kept_own_none", rank=dist.get_rank(), line=shortened(users_line() or caller()))

    def answering(name: str, kind: str, without_sender: Callable[[Arguments], None]) -> None:
        function = current(f"torch.distributed:{name}")

        @functools.wraps(function)
        def answer(*args: Any, **kwargs: Any) -> Any:
            arguments = inspect.signature(function).bind(*args, **kwargs).arguments
            route = route_of(kind, sender := _sender(arguments), arguments.get("group"))
            if (sender == dist.get_rank() and kind != "recv") or mail.holds(route):
                return function(*args, **kwargs)
            if mail.has_run_out(route) and hooks.figures.get("steps"):
                hooks.end_early()
            return without_sender(arguments)

        for module in _MODULES:
            patch(f"{module}:{name}", answer)

    answering("broadcast_object_list", "broadcast", keep_own)
    answering("scatter_object_list", "scatter", refuse)
    answering("recv_object_list", "recv", refuse)


def _sender(arguments: Arguments) -> int:
    if arguments.get("group_src") is None:
        return arguments.get("src") or 0
    group: Any = arguments.get("group") or dist.group.WORLD
    return dist.get_global_rank(group, arguments["group_src"])
