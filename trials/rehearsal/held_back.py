"""Keeps what a job wrote in its trial's folder, for the user to look at."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ...devices.units import MIB, format_bytes
from ..records.secrets import Scrubber

HELD_BACK = "held-back"
_OUTSIDE = "_elsewhere"  # in it, for paths outside the job's folder
_MOST_BYTES, _MOST_SHARE_OF_FREE = 64 * MIB, 0.01  # so that no number of trials fills the disk
_NAMES_SHOWN = 4


def hold_back(changes: Mapping[Path, Path], folder: Path, cwd: Path, scrubber: Scrubber) -> Iterator[str]:
    """Moves the changes there, the smallest first, and yields notes."""
    room_bytes = min(_MOST_BYTES, _MOST_SHARE_OF_FREE * shutil.disk_usage(folder).free)
    sizes = {path: stored.lstat().st_size for path, stored in changes.items()}
    kept, too_large, with_secrets = [], [], []
    for path in sorted(sizes, key=sizes.__getitem__):
        stored = changes[path]
        if sizes[path] > room_bytes:
            too_large.append(path)
        elif scrubber.finds_any(os.fsencode(path) + b" " + (b"" if stored.is_symlink() else stored.read_bytes())):
            with_secrets.append(path)
        else:
            inside = path.relative_to(cwd) if path.is_relative_to(cwd) else _OUTSIDE / path.relative_to("/")
            (folder / HELD_BACK / inside).parent.mkdir(parents=True, exist_ok=True)
            stored.rename(folder / HELD_BACK / inside)
            room_bytes -= sizes[path]
            kept.append(path)
    if kept:
        yield f"nothing that the job wrote has landed. Held back in {folder / HELD_BACK}: {listed(kept, cwd)}"
    if too_large:
        size = format_bytes(sum(sizes[path] for path in too_large))
        yield f"{size} that the job wrote has not landed, and is too much to keep: {listed(too_large, cwd)}"
    if with_secrets:
        yield f"not kept, since the job wrote a secret there: {listed(with_secrets, cwd)}"


def listed(paths: Sequence[Path], cwd: Path) -> str:
    """The job's own folder comes first."""
    shown = [path.relative_to(cwd) if path.is_relative_to(cwd) else path for path in paths]
    shown.sort(key=lambda path: (path.is_absolute(), path))
    names = os.fsencode(", ".join(map(str, shown[:_NAMES_SHOWN]))).decode(errors="backslashreplace")
    return names if len(paths) <= _NAMES_SHOWN else f"{names} and {len(paths) - _NAMES_SHOWN} more"
