"""Names a piece of work by everything that could change its outcome: code, versions, settings and input."""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import json
import platform
from pathlib import Path
from typing import Any

from ..devices.libraries import library_path

_PACKAGES = ("alloclab", "torch", "transformers", "safetensors", "omnimalloc", "rmm-cu13", "rmm-cu12")
_FOLDERS = ("allocators", "devices", "experiments", "runtime", "traces")


@functools.cache
def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        for distribution in importlib.metadata.distributions(name=package):
            found.setdefault(package, distribution.version)
    return found


@functools.cache
def _code() -> str:
    root, digest = Path(__file__).parent.parent, hashlib.sha256()
    sources = [path for folder in _FOLDERS for path in (root / folder).rglob("*.py")]
    for path in sorted([*sources, *library_path("allocators").parent.glob("*.so")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def fingerprint(*parts: Any) -> str:
    return hashlib.sha256(json.dumps([_code(), versions(), parts], sort_keys=True).encode()).hexdigest()[:24]
