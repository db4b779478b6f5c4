"""While a job's loops are followed, Python reports every call. Our own busiest code is spared that."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from typing import Any, TypeVar

_Result = TypeVar("_Result")

# `sys.settrace(None)` would do, but from Python 3.12 each change of it rewrites the bytecode of all that runs.
_CAN_SUSPEND = sys.implementation.name == "cpython" and sys.version_info >= (3, 11)
if _CAN_SUSPEND:
    _this_thread = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
    _suspend = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThreadState_EnterTracing", ctypes.pythonapi))
    _resume = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThreadState_LeaveTracing", ctypes.pythonapi))


def untraced(call: Callable[..., _Result], *args: Any) -> _Result:
    if not _CAN_SUSPEND or sys.gettrace() is None:
        return call(*args)
    _suspend(thread := _this_thread())
    try:
        return call(*args)
    finally:
        _resume(thread)
