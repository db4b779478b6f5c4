"""The one thing that leaves a rehearsal: a file that a hub's client downloaded, whole, into its own cache."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from ...devices.whole_file import whole_file
from .layer import Layer

# Recognized by layout, since a script can put these caches anywhere.
_HUB_ENTRY = re.compile(r"/(models|datasets|spaces|kernels)--[^/]+/(?P<part>blobs|refs|snapshots|trees|\.no_exist)/")
_TORCH_HUB_ENTRY = re.compile(r"/hub/checkpoints/[^/]+$")


def keep_downloads(layer: Layer, changes: Mapping[Path, Path]) -> list[Path]:
    """Adds them to the real caches, and returns their paths. A file that the job wrote to afterwards is not one."""
    finished_at: dict[Path, int] = {}
    for entry in layer.entries("downloads", "\0"):
        time_ns, _, path = entry.partition(" ")
        finished_at[Path(path)] = min(int(time_ns), finished_at.get(Path(path), int(time_ns)))

    def belongs(path: Path, stored: Path) -> bool:
        entry = _HUB_ENTRY.search(str(path))
        if stored.is_symlink():
            return bool(entry) and os.path.isfile(os.path.normpath(path.parent / stored.readlink()))
        if entry and entry["part"] not in ("blobs", "snapshots"):  # what the hub said about the repository
            return True
        return bool(entry or _TORCH_HUB_ENTRY.search(str(path))) and finished_at.get(path) == stored.stat().st_mtime_ns

    links_last = sorted(changes.items(), key=lambda change: change[1].is_symlink())  # so that none ever dangles
    return [path for path, stored in links_last if belongs(path, stored) and _add(stored, path)]


def _add(stored: Path, path: Path) -> bool:
    # A link on the way is one that the job replaced with a folder: it leads somewhere the job never wrote.
    if os.path.lexists(path) or path.parent.resolve() != path.parent:
        return False
    with contextlib.suppress(OSError):  # a cache that is full or read-only costs only time
        path.parent.mkdir(parents=True, exist_ok=True)
        with whole_file(path) as partial:
            shutil.move(stored, partial)
        return True
    return False
