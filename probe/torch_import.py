"""Runs code when a module is imported, and keeps a job's children in its trial.

Every Python that the job starts imports this, so it imports little.
"""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

FOLDER_VARIABLE = "ALLOCLAB_TRIAL_FOLDER"
CUPY_VARIABLE = "ALLOCLAB_SHARES_WITH_CUPY"
BYTECODE_VARIABLE = "ALLOCLAB_BYTECODE_FOLDER"
STARTUP_VARIABLE = "ALLOCLAB_STARTUP_FOLDER"  # the preloaded library keeps it first on every child's PYTHONPATH
STARTUP_FOLDER = os.path.join(os.path.dirname(__file__), "startup")
# In a stage's folder: stand-ins for the driver, which processes that are not followed find.
NO_CARD_FOLDER = ".alloclab-no-card"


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
                after()

        self._loader.exec_module = run_then_attach  # type: ignore[union-attr]
        for before in self.befores:
            before()

    def exec_module(self, module: ModuleType) -> None:
        """Python looks for this method, and by the time that it would call it the real loader is back."""

    def __getattr__(self, name: str) -> Any:
        """For code that only asks where the module is, without importing it."""
        return getattr(self.__dict__.get("_loader"), name)


def on_import(name: str, after: Callable[[], None], before: Callable[[], None] = lambda: None) -> None:
    if name in sys.modules:
        before()
        after()
    elif hook := next((each for each in sys.meta_path if isinstance(each, _ImportHook) and each.name == name), None):
        hook.befores.append(before)
        hook.afters.append(after)
    else:
        sys.meta_path.insert(0, _ImportHook(name, before, after))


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


def followed(environment: Mapping[str, str], folder: str) -> dict[str, str]:
    """The environment, with what makes a process a part of the trial in that folder."""
    result = {**environment, FOLDER_VARIABLE: folder, STARTUP_VARIABLE: STARTUP_FOLDER}
    first = {"PYTHONPATH": STARTUP_FOLDER}
    if os.path.isdir(no_card := os.path.join(folder, NO_CARD_FOLDER)):
        first["LD_LIBRARY_PATH"] = no_card
    for variable, path in first.items():
        others = [each for each in result.get(variable, "").split(os.pathsep) if each and each != path]
        result[variable] = os.pathsep.join([path, *others])
    return result


def follow_children(folder: str) -> None:
    """A script may give its child an environment of its own making."""
    popen: Any = subprocess.Popen
    execute = popen._execute_child

    def execute_followed(self: Any, *args: Any) -> None:
        *leading, environment = args[:7]
        given = os.environ if environment is None else environment
        as_text = {os.fsdecode(key): os.fsdecode(value) for key, value in given.items()}
        execute(self, *leading, followed(as_text, folder), *args[7:])

    popen._execute_child = execute_followed
