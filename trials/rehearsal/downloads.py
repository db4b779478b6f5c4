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
# Xet downloads are stored once for all repositories. Beside each is a list of the links to it.
_SHARED_BLOB = re.compile(r"/blobs/[0-9a-f]{2}/[0-9a-f]{64}(?P<links>\.refs)?$")
_SHARED_BLOBS_MARKER = "/blobs/.huggingface-shared-blobs"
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
        if str(path).endswith(_SHARED_BLOBS_MARKER):
            return True
        is_in_a_cache = entry or _SHARED_BLOB.search(str(path)) or _TORCH_HUB_ENTRY.search(str(path))
        return bool(is_in_a_cache) and finished_at.get(path) == stored.stat().st_mtime_ns

    # So that no link ever dangles: a snapshot's leads to its repository's blob, which may lead to a shared one.
    in_order = sorted(changes.items(), key=lambda change: (change[1].is_symlink(), "snapshots" in change[0].parts))
    kept = [path for path, stored in in_order if belongs(path, stored) and _add(stored, path)]
    for path, stored in changes.items():
        if (blob := _SHARED_BLOB.search(str(path))) and blob["links"] and os.path.isfile(path.with_suffix("")):
            _add_links(stored, path)
    return kept


def _add_links(stored: Path, path: Path) -> None:
    """The hub deletes a shared blob once no link on its list is left."""
    with contextlib.suppress(OSError), path.open("a+b") as listed:
        listed.seek(0)
        known = listed.readlines()
        listed.writelines(line for line in stored.read_bytes().splitlines(keepends=True) if line not in known)
        stored.unlink()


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
