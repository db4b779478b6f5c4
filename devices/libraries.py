"""Finds the native libraries that are built at install."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path


def _folders() -> Iterator[str]:
    yield from sys.modules[__name__.partition(".")[0]].__path__
    # An editable install keeps the Python files in the checkout and the libraries in site-packages.
    import importlib.metadata

    yield str(importlib.metadata.distribution("alloclab").locate_file("alloclab"))


def library_path(name: str) -> Path:
    for folder in _folders():
        if (path := Path(folder, "lib", f"lib{name}.so")).is_file():
            return path
    raise FileNotFoundError(f"lib{name}.so is not built: run `make install` in the checkout, or reinstall alloclab")
