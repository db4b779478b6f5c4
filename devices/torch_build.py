"""Which build of torch this Python has, found without importing it."""

from __future__ import annotations

import functools
import importlib.util
import re
import runpy
from pathlib import Path

from .device import DeviceError

Build = tuple[str, "str | None"]  # torch's version, and that of the CUDA it was built for

OLDEST_TORCH, NEWEST_TORCH = (2, 5), (2, 16)  # that the probe and our allocators have been run under
INSTALL_CUDA_BUILD = "Install the CUDA build, which needs no GPU or driver: pip install --force-reinstall"
_CUDA_MAJORS = ("12", "13")


@functools.cache
def torch_build() -> Build:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise DeviceError(f"torch is not installed. {INSTALL_CUDA_BUILD} torch")
    values = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    return values["__version__"], values["cuda"]


def release_of(version: str) -> tuple[int, ...]:
    """The first two numbers, such as (2, 5) for 2.5.1+cu124."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def cuda_major(build: Build) -> str:
    return (build[1] or "").partition(".")[0]


def why_it_cannot_host(build: Build) -> str | None:
    """What keeps the virtual GPU from standing in for this build's CUDA, and the cure."""
    version, cuda = build
    if release_of(version) < OLDEST_TORCH:
        return f"torch {version} is older than 2.5, which the virtual GPU needs: pip install --upgrade torch"
    if cuda_major(build) in _CUDA_MAJORS:
        return None
    kind = f"a CUDA {cuda} build" if cuda else "built without CUDA"
    cure = f"{INSTALL_CUDA_BUILD} torch=={version.partition('+')[0]}"
    return f"torch {version} is {kind} and cannot host the virtual GPU. {cure}"
