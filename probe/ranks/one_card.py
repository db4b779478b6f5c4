"""Refuses a process that uses several cards, since a trial measures one."""

from __future__ import annotations

import functools

import torch

from ...allocators import Pluggable
from ...devices.patching import Arguments, Original, wrap
from ..hooks import Hooks


def refuse_several_cards(hooks: Hooks) -> None:
    @wrap("torch.nn:DataParallel.__init__", by_name=["device_ids"])
    def construct_on_one_card(construct: Original, arguments: Arguments) -> None:
        device_ids = arguments["device_ids"]
        count = torch.cuda.device_count() if device_ids is None else len(device_ids)
        if count > 1:
            hooks.refuse("data_parallel", cards=count)
        if device_ids is None:
            hooks.found("data_parallel_alone")
        construct()

    hooks.at_end.append(functools.partial(_check_cards, hooks))


def _check_cards(hooks: Hooks) -> None:
    gpu, allocator = hooks.measurement.gpu, hooks.measurement.allocator
    if gpu and gpu.missing_card:
        hooks.refuse("missing_card", card=gpu.missing_card)
    if isinstance(allocator, Pluggable) and allocator.has_refused_a_card():
        hooks.refuse("several_cards", cards="a second card")
    if allocator and allocator.torch_keeps_books:
        used = [f"cuda:{card}" for card in range(torch._C._cuda_getDeviceCount()) if _has_held_tensors(card)]
        if len(used) > 1:
            hooks.refuse("several_cards", cards=" and ".join(used))


def _has_held_tensors(card: int) -> bool:
    return torch._C._cuda_memoryStats(card)["allocated_bytes"]["all"]["peak"] > 0
