"""Points Inductor and Triton at alloclab's own cache, whatever the job sets. Nothing here is timed, and no kernel has
a binary, so what is stored would harm a real run."""

from __future__ import annotations

import hashlib
import os
import sys
import tempfile
from pathlib import Path

from ...devices import Device
from ...devices.on_import import on_import
from ...devices.patching import patch
from ...devices.torch_build import torch_build

_FOLDERS = "torch._inductor.runtime.cache_dir_utils"
_VERSION = 1  # raise it when a change to this package changes the code that Inductor or Triton stores


def folder_for(card: Device, cache_folder: Path) -> Path:
    """Cards that differ only in their memory get the same code."""
    identity = (
        _VERSION,
        sys.version_info[:2],
        torch_build(),
        card.name,
        card.capability,
        card.sms,
        card.threads_per_sm,
        card.shared_bytes_per_sm,
    )
    # If a job moves its home or its caches, a rehearsal knows a folder of this name for scratch, and drops it.
    return cache_folder / "compiled" / f"torchinductor_{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}"


def _can_be_made(folder: Path) -> bool:
    nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    return nearest.is_dir() and os.access(nearest, os.W_OK)


def use_our_caches(card: Device, cache_folder: Path) -> str:
    """Returns the folder that is left for Triton."""
    folder = folder_for(card, cache_folder).absolute()
    if not _can_be_made(folder):  # every job with an optimizer imports Dynamo, which makes the folder
        folder = Path(tempfile.gettempdir(), f"torchinductor_alloclab_{os.getuid()}", folder.name)
    inductor, triton = str(folder / "inductor"), str(folder / "triton")

    def inductor_folder() -> str:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=inductor, TRITON_CACHE_DIR=triton)
        os.makedirs(inductor, exist_ok=True)
        return inductor

    def redirect_inductor() -> None:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=inductor, TRITON_CACHE_DIR=triton)
        patch(f"{_FOLDERS}:cache_dir", inductor_folder)
        patch(f"{_FOLDERS}:default_cache_dir", lambda: inductor)
        patch(f"{_FOLDERS}:triton_cache_dir", lambda _device: triton)

    on_import(_FOLDERS, redirect_inductor)
    return triton
