"""Hides the trial from Dynamo: its callbacks, which run in the middle of compiled functions, and its dispatch modes."""

from __future__ import annotations

import functools
import os
from contextlib import ExitStack
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from ...devices.torch_build import release_of
from ...devices.torch_names import current, patch
from ..torch_import import on_import
from ..values.operators import OperatorMode, active_modes

_CHECK = "torch._dynamo.trace_rules:check"
_GUARDS = "torch._dynamo.guards:CheckFunctionManager.__init__"

_ROOT = Path(__file__).parents[2]
_OUR_FOLDERS = tuple(f"{_ROOT / name}{os.sep}" for name in ("allocators", "devices", "probe", "traces", "trials"))


@functools.cache
def hide_our_frames() -> None:
    """Dynamo can still trace through one of our patches, where the job's code calls it."""
    on_import("torch._dynamo.trace_rules", _skip_our_frames)


def _skip_our_frames() -> None:
    check = current(_CHECK)

    def skips(code: Any, *args: Any, **kwargs: Any) -> bool:
        is_ours = isinstance(code, CodeType) and code.co_filename.startswith(_OUR_FOLDERS)
        return is_ours or check(code, *args, **kwargs)

    patch(_CHECK, skips)


def make_guards_under_our_modes() -> None:
    """Before torch 2.10, a tensor's guard holds whether a dispatch mode is on. Dynamo turns ours off to compile, so no
    guard would ever pass, and each call would compile again until Dynamo gave up."""
    if release_of(torch.__version__) < (2, 10):
        on_import(_GUARDS.partition(":")[0], functools.partial(_restore_modes_for_guards, active_modes()))


def _restore_modes_for_guards(modes: list[OperatorMode]) -> None:
    make_guards = current(_GUARDS)

    def under_modes(*args: Any, **kwargs: Any) -> None:
        with ExitStack() as stack:
            for mode in [each for each in modes if each not in active_modes()]:
                stack.enter_context(mode.on_this_thread())
            make_guards(*args, **kwargs)

    patch(_GUARDS, under_modes)
