"""Makes large imports faster."""

from __future__ import annotations

import gc
import importlib
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collection() -> Iterator[None]:
    """torch, transformers and MLflow make millions of objects that never die. Left on, the garbage collector goes
    over them again and again, which is a third of the time that they take to import."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def import_transformers() -> None:
    """It loads lazily, and this is most of what a trial needs."""
    importlib.import_module("transformers.models.llama.configuration_llama")
