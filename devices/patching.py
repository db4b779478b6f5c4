"""The one way to change torch, a library or Python's own modules: `wrap` a function, or `patch` in a stand-in.

A name is written `package.module:Class.attribute`. A patch that silently missed its target would give a wrong figure,
so a name that is missing is an error. torch_names.py says what a release of torch may lack.
"""

from __future__ import annotations

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import FrameType, FunctionType
from typing import Any, TypeVar

from . import torch_names
from .device import DeviceError
from .on_import import on_import

Original = Callable[..., Any]
Arguments = dict[str, Any]
Wrapper = TypeVar("Wrapper", bound=Callable[..., Any])


class LibraryLacks(DeviceError):
    def __init__(self, name: str, parameters: Sequence[str] = ()) -> None:
        package = name.partition(":")[0].partition(".")[0]
        self.library = f"{package} {getattr(sys.modules.get(package), '__version__', '')}".strip()
        self.name = name.replace(":", ".") + (f"({', '.join(parameters)})" if parameters else "")
        super().__init__(f"{self.library} lacks {self.name}, which alloclab relies on")


def wrap(
    *names: str, by_name: Sequence[str] | None = None, lazily: bool = False, until: ExitStack | None = None
) -> Callable[[Wrapper], Wrapper]:
    """Decorates `wrapper(original, *args, **kwargs)`, which then runs in place of each function that is named.

    `by_name` lists parameters that the function must have. The wrapper is then `wrapper(call, arguments)`: it may
    change the arguments, which come by their names, and `call()` runs the function with them.
    `lazily` waits until the job imports the module. The function is put back when `until` closes.
    """

    def decorate(wrapper: Wrapper) -> Wrapper:
        for name in names:
            by_names = functools.partial(_wrapped_by_name, wrapper, name, by_name or ())
            _change(name, functools.partial(wrapped, wrapper) if by_name is None else by_names, lazily, until)
        return wrapper

    return decorate


def patch(name: str, value: Any, *, lazily: bool = False, until: ExitStack | None = None) -> None:
    """As `wrap`, for a class, a property or a function that has no use for the original."""

    def stand_in(original: Any) -> Any:
        # Dynamo reads this of torch's context managers as it is imported.
        if isinstance(value, FunctionType) and hasattr(original, "__wrapped__"):
            vars(value).setdefault("__wrapped__", original.__wrapped__)
        return value

    _change(name, stand_in, lazily, until)


def wrapped(wrapper: Callable[..., Any], original: Original) -> Original:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return call


def callers_frame() -> FrameType:
    """For a wrapper: where the function that it wraps was called."""
    return sys._getframe(3)


def _wrapped_by_name(wrapper: Callable[..., Any], name: str, needs: Sequence[str], original: Original) -> Original:
    signature = inspect.signature(original)
    if not set(needs) <= set(signature.parameters):
        raise LibraryLacks(name, needs)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        # A decorator may take keywords that the signature does not show, as huggingface_hub's takes `proxies`.
        unlisted = {key: kwargs.pop(key) for key in list(kwargs) if not takes_any and key not in signature.parameters}
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return wrapper(lambda: original(*bound.args, **bound.kwargs, **unlisted), bound.arguments)

    return call


def _change(name: str, make: Callable[[Any], Any], lazily: bool, until: ExitStack | None) -> None:
    if lazily:
        on_import(name.partition(":")[0], lambda: _change(name, make, False, until))
        return
    if torch_names.is_torchs(name):
        if not (found := torch_names.find(name)):
            return
        name = found
    elif not torch_names.exists(name):
        raise LibraryLacks(name)
    module, _, path = name.partition(":")
    parent, _, attribute = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{parent}")
    if isinstance(original := inspect.getattr_static(owner, attribute, None), staticmethod | classmethod):
        setattr(owner, attribute, type(original)(make(original.__func__)))
    else:
        setattr(owner, attribute, make(original := getattr(owner, attribute)))
    if until:
        until.callback(setattr, owner, attribute, original)
