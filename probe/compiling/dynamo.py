"""Hides the trial from Dynamo: its callbacks, which run in the middle of compiled functions, and its dispatch modes."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from ...devices.patching import Original, wrap
from ...devices.torch_build import release_of
from ..values.operators import active_modes, on_this_thread

_ROOT = Path(__file__).parents[2]
_OUR_FOLDERS = tuple(f"{_ROOT / name}{os.sep}" for name in ("allocators", "devices", "probe", "traces", "trials"))


@functools.cache
def hide_our_frames() -> None:
    """Dynamo can still trace through one of our patches, where the job's code calls it."""

    @wrap("torch._dynamo.trace_rules:check", lazily=True)
    def skips(check: Original, code: Any, *args: Any, **kwargs: Any) -> bool:
        is_ours = isinstance(code, CodeType) and code.co_filename.startswith(_OUR_FOLDERS)
        return is_ours or check(code, *args, **kwargs)


def make_guards_under_our_modes() -> None:
    """Before torch 2.10, a tensor's guard holds whether a dispatch mode is on. Dynamo turns ours off to compile, so no
    guard would ever pass, and each call would compile again until Dynamo gave up."""
    if release_of(torch.__version__) >= (2, 10):
        return
    modes = active_modes()

    @wrap("torch._dynamo.guards:CheckFunctionManager.__init__", lazily=True)
    def under_modes(make_guards: Original, *args: Any, **kwargs: Any) -> None:
        with on_this_thread(modes):
            make_guards(*args, **kwargs)
