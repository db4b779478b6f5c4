"""Names a piece of work by everything that could change its outcome: code, versions, settings and input."""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import inspect
import json
import platform
from pathlib import Path
from typing import Any

from ...allocators import load_backend
from ...devices.libraries import library_path
from ...devices.torch_build import torch_build
from .spec import TrialSpec

_PACKAGES = ("alloclab", "torch", "transformers", "safetensors", "omnimalloc", "rmm-cu13", "rmm-cu12")
_FOLDERS = ("allocators", "devices", "experiments", "probe", "runtime", "traces", "trials")


@functools.cache
def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        for distribution in importlib.metadata.distributions(name=package):
            found.setdefault(package, distribution.version)

    if "torch" in found and (cuda := torch_build()[1]):
        found["cuda"] = cuda
    return found


@functools.cache
def _code() -> str:
    root, digest = Path(__file__).parents[2], hashlib.sha256()
    sources = [path for folder in _FOLDERS for path in (root / folder).rglob("*.py")]
    for path in sorted([*sources, *library_path("allocators").parent.glob("*.so")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def fingerprint(*parts: Any) -> str:
    return hashlib.sha256(json.dumps([_code(), versions(), parts], sort_keys=True).encode()).hexdigest()[:24]


def _stamps(paths: Any) -> list[tuple[str, int, int]]:
    return sorted((str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.is_file())


def spec_fingerprint(spec: TrialSpec, *, for_plan: bool = False) -> str:
    """What a script reads is known only once it has run: see rehearsal/inputs.py."""
    data = spec.to_json() | {"notes": [], "given": [], "timeout_s": 0, "options": spec.kind.identity(spec, for_plan)}
    files = [Path(inspect.getfile(load_backend(spec.allocator.backend)))]
    if spec.generation and spec.generation.folder:
        files += Path(spec.generation.folder).iterdir()
    if plan := spec.allocator.options.get("plan"):
        files.append(Path(plan).expanduser())
    return fingerprint(data, _stamps(files))
