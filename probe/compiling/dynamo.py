"""Keeps Dynamo from compiling the trial's own callbacks, which run in the middle of a job's compiled functions."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from types import CodeType
from typing import Any

from ...devices.torch_names import current, patch
from ..torch_import import on_import

_CHECK = "torch._dynamo.trace_rules:check"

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
