"""Finds the native libraries that are built at install."""

from __future__ import annotations

import importlib.metadata
import sys
from pathlib import Path


def library_path(name: str) -> Path:
    # An editable install keeps the Python files in the checkout and the libraries in site-packages.
    root = sys.modules[__name__.partition(".")[0]]
    folders = [*root.__path__, str(importlib.metadata.distribution("alloclab").locate_file("alloclab"))]
    for folder in folders:
        if (path := Path(folder, "lib", f"lib{name}.so")).is_file():
            return path
    raise FileNotFoundError(f"lib{name}.so is not built: run `make install` in the checkout, or reinstall alloclab")
