"""Attaches the trial to a process of the user's job at the moment that it imports torch.

Every Python that the job starts imports this, so it imports little. A process that never imports torch is left alone.
"""

from __future__ import annotations

import importlib
import os
from typing import Any

from ..devices.on_import import on_import
from .in_rehearsal import prepare_process
from .torch_import import BYTECODE_VARIABLE, CUPY_VARIABLE, FOLDER_VARIABLE, follow_children


def wait_for_torch() -> None:
    if not (folder := os.environ.get(FOLDER_VARIABLE)):
        return
    attached: list[Any] = []

    def before() -> None:
        from .attached import AttachedProcess

        attached.append(AttachedProcess(folder))

    follow_children(folder)
    prepare_process(os.environ.get(BYTECODE_VARIABLE))
    on_import("torch", before=before, after=lambda: attached[0].torch_is_imported())
    if os.environ.get(CUPY_VARIABLE):  # its arrays must come from the pool, even if the script never imports torch
        on_import("cupy", after=lambda: importlib.import_module("torch").cuda.init())
