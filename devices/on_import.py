"""Runs code when a module is imported."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Called with a module's name and the error of code that waited for it, which the importer might catch and ignore.
on_failure: list[Callable[[str, Exception], None]] = []


class _ImportHook:
    """A finder that runs `before` and `after` around the first import of one module."""

    def __init__(self, name: str, before: Callable[[], None], after: Callable[[], None]) -> None:
        self.name, self.befores, self.afters = name, [before], [after]
        self._finding = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self.name or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec is not None:
            self._loader, spec.loader = spec.loader, self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        spec.loader = self._loader
        run = self._loader.exec_module  # type: ignore[union-attr]

        def run_then_attach(module: ModuleType) -> None:
            run(module)
            for after in self.afters:
                _run(self.name, after)

        self._loader.exec_module = run_then_attach  # type: ignore[union-attr]
        for before in self.befores:
            before()

    def exec_module(self, module: ModuleType) -> None:
        """Python looks for this method, and by the time that it would call it the real loader is back."""

    def __getattr__(self, name: str) -> Any:
        """For code that only asks where the module is, without importing it."""
        return getattr(self.__dict__.get("_loader"), name)


def _run(name: str, after: Callable[[], None]) -> None:
    try:
        after()
    except Exception as error:
        for report in on_failure:
            report(name, error)
        raise


def _wait_for_the_rest(spec: Any, after: Callable[[], None]) -> None:
    class WatchedSpec(type(spec)):  # other code may be waiting already
        def __setattr__(self, name: str, value: object) -> None:
            super().__setattr__(name, value)
            if name == "_initializing" and not value:
                spec.__class__ = ModuleSpec
                if spec.name in sys.modules:  # or its import failed
                    _run(spec.name, after)

    spec.__class__ = WatchedSpec


def on_import(name: str, after: Callable[[], None], before: Callable[[], None] = lambda: None) -> None:
    """The module may be whole already, or halfway through: its own `import torch` may be what attached the trial."""
    if name in sys.modules:
        before()
        spec = getattr(sys.modules[name], "__spec__", None)
        if getattr(spec, "_initializing", False):
            _wait_for_the_rest(spec, after)
        else:
            after()
    elif hook := next((each for each in sys.meta_path if isinstance(each, _ImportHook) and each.name == name), None):
        hook.befores.append(before)
        hook.afters.append(after)
    else:
        sys.meta_path.insert(0, _ImportHook(name, before, after))
