"""Wraps a function of a library other than torch, and refuses a release of it that has changed that function."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from ..hooks import Hooks

Arguments = dict[str, Any]
Wrapper = Callable[[Callable[[], Any], Arguments], Any]


def wrap(hooks: Hooks, module: str, path: str, needs: tuple[str, ...], wrapper: Wrapper) -> None:
    """`wrapper(call, arguments)` runs instead of the function at `path`, which must have the parameters in `needs`.

    `call()` runs the function with `arguments`, which the wrapper may change first. The module must be imported.
    """
    *owners, name = path.split(".")
    owner = functools.reduce(lambda each, part: getattr(each, part, None), owners, sys.modules[module])
    stored = inspect.getattr_static(owner, name, None)
    function: Any = getattr(stored, "__func__", stored)  # of a static or class method
    if function is None or not set(needs) <= set(inspect.signature(function).parameters):
        library = module.partition(".")[0]
        hooks.refuse(
            "library_lacks", library=f"{library} {sys.modules[library].__version__}", name=f"{path}({', '.join(needs)})"
        )
    signature = inspect.signature(function)

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return wrapper(lambda: function(*bound.args, **bound.kwargs), bound.arguments)

    setattr(owner, name, wrapped if stored is function else type(stored)(wrapped))
