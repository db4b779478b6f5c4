"""What a trial runs. Each module imports without torch, and has two functions:

`resolve(keys, spec) -> spec` checks the config, in the parent. `run(spec, session)` does the work, in the trial.
"""

from __future__ import annotations

import importlib
from types import ModuleType

NAMES = ("inference", "transformers", "snapshot", "script")


def load(name: str) -> ModuleType:
    return importlib.import_module(f".{name}", __name__)
