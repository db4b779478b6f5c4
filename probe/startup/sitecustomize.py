"""Python runs this as it starts, in every process of a user's job: this folder leads the job's PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys


def _follow_this_process() -> None:
    # Another environment's Python may lack alloclab. Such a process finds no card, and the trial says so.
    if importlib.util.find_spec("alloclab") and sys.version_info >= (3, 11):
        importlib.import_module("alloclab.probe.at_startup").wait_for_torch()


def _run_the_hidden_one() -> None:
    """The user or the system may have a module of this name."""
    here = os.path.dirname(__file__)
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", [path for path in sys.path if path != here])
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


_run_the_hidden_one()
_follow_this_process()
