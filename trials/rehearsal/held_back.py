"""Keeps what a job wrote in its trial's folder, for the user to look at."""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ...devices.units import MIB, format_bytes
from ..listing import first_few
from ..records.files import HELD_BACK
from ..records.secrets import Scrubber
from .secret_files import is_named_for_secrets, secrets_in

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
        elif _may_hold_a_secret(path, stored, cwd, scrubber):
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
        yield f"not kept, since there may be a secret in them: {listed(with_secrets, cwd)}"


def _may_hold_a_secret(path: Path, stored: Path, cwd: Path, scrubber: Scrubber) -> bool:
    """A change to an earlier file brings what that held along, and dotfiles and private files hold passwords."""
    if stored.is_symlink():
        return scrubber.finds_any(os.fsencode(path))
    if os.path.isfile(path):
        is_dotfile = not path.is_relative_to(cwd) and any(part.startswith(".") for part in path.parts)
        if is_dotfile or not path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH):
            return True
    if is_named_for_secrets(path) and any(secrets_in(stored)):
        return True
    return scrubber.finds_any(os.fsencode(path) + b" " + stored.read_bytes())


def listed(paths: Sequence[Path], cwd: Path) -> str:
    """The job's own folder comes first."""
    shown = [path.relative_to(cwd) if path.is_relative_to(cwd) else path for path in paths]
    shown.sort(key=lambda path: (path.is_absolute(), path))
    return os.fsencode(first_few(list(map(str, shown)), _NAMES_SHOWN)).decode(errors="backslashreplace")
