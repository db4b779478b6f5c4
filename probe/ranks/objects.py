"""Calls that receive Python objects. They are PyTorch's own where the sender has run, and otherwise answered here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ...devices.patching import Arguments, Original, wrap
from ..hooks import Hooks
from ..values.source_lines import caller, shortened, users_line
from .mail import Mail, route_of

_MODULES = ("torch.distributed", "torch.distributed.distributed_c10d")


def answer_object_calls(hooks: Hooks, mail: Mail) -> None:
    def refuse(*_: Any) -> None:
        hooks.refuse("waits_for_objects", rank=dist.get_rank(), line=shortened(users_line() or caller()))

    def keep_own(arguments: Arguments) -> None:
        if any(each is None for each in arguments["object_list"]):
            hooks.found("kept_own_none", rank=dist.get_rank(), line=shortened(users_line() or caller()))

    def answering(name: str, kind: str, without_sender: Callable[[Arguments], None]) -> None:
        @wrap(*(f"{module}:{name}" for module in _MODULES), by_name=["src", "group"])
        def answer(call: Original, arguments: Arguments) -> Any:
            route = route_of(kind, sender := _sender(arguments), arguments["group"])
            if (sender == dist.get_rank() and kind != "recv") or mail.holds(route):
                return call()
            if mail.has_run_out(route) and (steps := hooks.figures.get("steps")):
                hooks.end_early("stopped_early", steps=steps)
            return without_sender(arguments)

    answering("broadcast_object_list", "broadcast", keep_own)
    answering("scatter_object_list", "scatter", refuse)
    answering("recv_object_list", "recv", refuse)


def _sender(arguments: Arguments) -> int:
    if arguments.get("group_src") is None:
        return arguments.get("src") or 0
    group: Any = arguments.get("group") or dist.group.WORLD
    return dist.get_global_rank(group, arguments["group_src"])
