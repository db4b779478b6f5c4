"""Keeps a job's children in its trial.

Every Python that the job starts imports this, so it imports little.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from ..devices.patching import Original, wrap

FOLDER_VARIABLE = "ALLOCLAB_TRIAL_FOLDER"
CUPY_VARIABLE = "ALLOCLAB_SHARES_WITH_CUPY"
BYTECODE_VARIABLE = "ALLOCLAB_BYTECODE_FOLDER"
STARTUP_VARIABLE = "ALLOCLAB_STARTUP_FOLDER"  # the preloaded library keeps it first on every child's PYTHONPATH
STARTUP_FOLDER = os.path.join(os.path.dirname(__file__), "startup")
# In a stage's folder: stand-ins for the driver, which processes that are not followed find.
NO_CARD_FOLDER = ".alloclab-no-card"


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

    @wrap("subprocess:Popen._execute_child")
    def execute_followed(execute: Original, popen: Any, *args: Any) -> None:
        *leading, environment = args[:7]
        given = os.environ if environment is None else environment
        as_text = {os.fsdecode(key): os.fsdecode(value) for key, value in given.items()}
        execute(popen, *leading, followed(as_text, folder), *args[7:])
