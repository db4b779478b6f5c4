"""Wraps a function of a library other than torch, and refuses a release of it that has changed that function."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

from ..hooks import Hooks
from ..torch_import import on_import

Arguments = dict[str, Any]
Wrapper = Callable[[Callable[[], Any], Arguments], Any]


def once_imported(module: str, then: Callable[[], None]) -> None:
    """`on_import`, which also waits for a module that is halfway through: its own `import torch` may be the first."""
    spec = getattr(sys.modules.get(module), "__spec__", None)
    if spec is None or not getattr(spec, "_initializing", False):
        on_import(module, then)
        return

    class WatchedSpec(ModuleSpec):
        def __setattr__(self, name: str, value: object) -> None:
            super().__setattr__(name, value)
            if name == "_initializing" and not value:
                spec.__class__ = ModuleSpec
                if module in sys.modules:  # or its import failed
                    then()

    spec.__class__ = WatchedSpec


def wrap(hooks: Hooks, module: str, path: str, needs: tuple[str, ...], wrapper: Wrapper) -> None:
    """`wrapper(call, arguments)` runs instead of the function at `path`, which must have the parameters in `needs`.

    `call()` runs the function with `arguments`, which the wrapper may change first. The module must be imported.
    """
    *owners, name = path.split(".")
    owner = functools.reduce(lambda each, part: getattr(each, part, None), owners, sys.modules[module])
    function: Any = getattr(owner, name, None)
    if function is None or not set(needs) <= set(inspect.signature(function).parameters):
        library = module.partition(".")[0]
        hooks.refuse(
            f"{library} {sys.modules[library].__version__} lacks {path}({', '.join(needs)}), which alloclab relies "
            f"on, so its figures could be wrong. docs/models.md names the releases that work"
        )
    signature = inspect.signature(function)

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return wrapper(lambda: function(*bound.args, **bound.kwargs), bound.arguments)

    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(wrapped) if is_static else wrapped)
