"""The folder in which the preloaded library keeps what a job did. native/layer.hpp describes its format."""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..records.files import LAYER

_MOVED_PREFIX = "/././."


class Layer:
    def __init__(self, folder: Path) -> None:
        self.root = folder / LAYER

    def create(self, direct: Sequence[Path], *, guards_files: bool, guards_network: bool) -> None:
        """Starts empty. Paths under those in `direct` will bypass the layer."""
        remove_tree(self.root)
        for name in ("upper", "hidden", "scratch", "marks"):
            (self.root / name).mkdir(parents=True)
        (self.root / "direct").write_bytes(b"".join(os.fsencode(path) + b"\0" for path in direct))
        for name in ("reads", "refused", "downloads", "programs"):
            (self.root / name).touch(0o600)
        if guards_files:
            (self.root / "guards-files").touch()
        if guards_network:
            (self.root / "guards-network").touch()

    def changes(self) -> dict[Path, Path]:
        """The files and links that the job made: where it put each, and where that is stored."""
        changes = {}
        for path, stored, mode in self._leaves("upper"):
            if stat.S_ISREG(mode):
                stored.chmod(mode | stat.S_IRUSR)
                changes[path] = stored
            elif stat.S_ISLNK(mode) and not os.readlink(stored).startswith(_MOVED_PREFIX):
                changes[path] = stored
        return changes

    def deletions(self) -> list[Path]:
        """Earlier files and folders that the job deleted or moved away."""
        return [path for path, _, mode in self._leaves("hidden") if stat.S_ISREG(mode)]

    def entries(self, name: str, separator: str) -> list[str]:
        """Those of one of the layer's lists, in the order of their last appearance."""
        entries = os.fsdecode((self.root / name).read_bytes()).split(separator)[:-1]
        return list(dict.fromkeys(reversed(entries)))[::-1]

    def reads_since(self, offset: int) -> tuple[list[str], int]:
        """The paths past that place in the list, and the place after them."""
        with (self.root / "reads").open("rb") as file:
            file.seek(offset)
            whole, end, _ = file.read().rpartition(b"\0")
        return os.fsdecode(whole).split("\0"), offset + len(whole) + len(end)

    def marks(self) -> list[list[str]]:
        """The kind and the name of each thing that is the job's own."""
        return [path.name.split("-", 1) for path in self.root.glob("marks/*-*")]

    def refused_connections(self) -> list[str]:
        """Without tries at one of the job's own servers that came before it had started."""
        lines = (line.partition("\t") for line in self.entries("refused", "\n"))
        return [words for port, _, words in lines if not os.path.isfile(f"{self.root}/marks{port}")]

    def _leaves(self, name: str) -> Iterator[tuple[Path, Path, int]]:
        tree = self.root / name
        for stored, mode in _leaves(tree):
            yield "/" / stored.relative_to(tree), stored, mode


def _leaves(root: Path) -> Iterator[tuple[Path, int]]:
    """Files, links and empty folders with their modes. Opens up any folder that the job made read-only."""
    pending = [root]
    while pending:
        path = pending.pop()
        mode = path.lstat().st_mode
        children = []
        if stat.S_ISDIR(mode):
            if mode & stat.S_IRWXU != stat.S_IRWXU:
                path.chmod(mode | stat.S_IRWXU)
            children = sorted(path.iterdir(), reverse=True)
        if children:
            pending += children
        else:
            yield path, mode


def remove_tree(root: Path) -> None:
    if not root.exists():
        return
    try:
        shutil.rmtree(root)
    except PermissionError:
        for _ in _leaves(root):
            pass
        shutil.rmtree(root)
