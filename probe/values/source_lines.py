"""Tells the user's code from libraries, and finds where in it a thread is running."""

from __future__ import annotations

import sys
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any, NamedTuple

_PACKAGES = ("alloclab", "torch", "transformers", "accelerate")  # libraries even when run from a checkout
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen ")
_GENERATED = "torch._inductor.runtime.compile_tasks."  # begins the name of each module that Inductor writes
# These only pass on what the caller asked of a tensor.
_GO_BETWEENS = ("torch._tensor", "torch.overrides", "torch.utils._device", "torch._ops")


class Site(NamedTuple):
    """One instruction of a running program. It holds no frame, and so no tensor."""

    code: CodeType
    offset: int  # bytes into the code
    line: int
    file: str  # equal code objects may come from different files

    @classmethod
    def of(cls, frame: FrameType) -> Site:
        return cls(frame.f_code, frame.f_lasti, frame.f_lineno, frame.f_code.co_filename)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def shortened(line: Site | str) -> str:
    """A source line with only the last of its folders."""
    return "/".join(PurePath(str(line)).parts[-2:])


def _is_generated(module_globals: dict[str, Any]) -> bool:
    return str(module_globals.get("__name__")).startswith(_GENERATED)


def is_users(file: str, module_globals: dict[str, Any]) -> bool:
    package = module_globals.get("__package__") or ""
    if package.partition(".")[0] in _PACKAGES or _is_generated(module_globals):
        return False
    if module_globals.get("__name__") == "__main__":
        return True
    installed = "/site-packages/" in file or "/dist-packages/" in file
    return not installed and not file.startswith(_STANDARD_LIBRARY)


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _is_ours(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith(("alloclab.probe.", "alloclab.devices."))


def _is_torchs(frame: FrameType) -> bool:
    """The wrappers that torch.compile generates belong to no module."""
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package == "torch" or "/torch/_functorch/" in frame.f_code.co_filename


def caller() -> Site:
    """The innermost line outside PyTorch and the virtual GPU, or else the outermost of all."""
    frame = sys._getframe(1)
    while frame.f_back and (_is_ours(frame) or _is_torchs(frame)):
        frame = frame.f_back
    return Site.of(frame)


def users_line() -> Site | None:
    """The innermost line of the user's, whatever libraries it called."""
    for frame in _frames():
        if is_users(frame.f_code.co_filename, frame.f_globals):
            return Site.of(frame)
    return None


def users_line_of(error: BaseException) -> str:
    """The innermost in its traceback. Empty if it has none."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if is_users(frame.f_code.co_filename, frame.f_globals):
            return f"{frame.f_code.co_filename}:{line}"
    return ""


def _operators_caller() -> FrameType | None:
    for frame in _frames():
        if not (_is_ours(frame) or frame.f_globals.get("__name__") in _GO_BETWEENS):
            return frame
    return None


def users_own_call() -> Site | None:
    """The user's line that called the running operator, or None if a library did."""
    frame = _operators_caller()
    return Site.of(frame) if frame and is_users(frame.f_code.co_filename, frame.f_globals) else None


def is_in_compiled_code() -> bool:
    """Whether code that Inductor wrote called the running operator."""
    frame = _operators_caller()
    return frame is not None and _is_generated(frame.f_globals)
