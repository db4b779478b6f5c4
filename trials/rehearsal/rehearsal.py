"""One run of a job as its parent process sees it: a fresh layer, the job's environment, and what is left after."""

from __future__ import annotations

import contextlib
import ctypes
import filecmp
import os
import shutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...devices.libraries import library_path
from ...devices.units import GIB, format_bytes
from ..errors import BadInput
from ..records.files import HELD_BACK, INPUTS
from ..records.folder import not_of_a_trial
from .downloads import keep_downloads
from .held_back import hold_back, listed
from .inputs import save_inputs
from .keeper import discard, kill_processes_of
from .layer import Layer, remove_tree
from .secret_files import JobScrubber

_PRELOAD_SEPARATORS = frozenset(" :$")  # the loader splits on the first two and expands the third
_LEFT_FREE_BYTES = 2 * GIB  # on the disk, or half of what was free if that is less
_OFFLINE = {
    # Trackers, which would otherwise end the job. wandb's offline mode writes through a static program.
    "WANDB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "offline",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # These download in native code, whose requests cannot be checked.
    "HF_HUB_DISABLE_XET": "1",
    "HF_HUB_ENABLE_HF_TRANSFER": "0",
    "AWS_MAX_ATTEMPTS": "1",
}


class Rehearsal:
    """With neither guard it only notes what the job reads. Writes in `folder`, the stage's own, and in `untouched`
    always go straight to disk."""

    def __init__(
        self, folder: Path, cwd: Path, *, guards_files: bool, guards_network: bool, untouched: Sequence[Path] = ()
    ) -> None:
        self._folder, self._cwd = folder.resolve(), cwd.resolve()
        self._guards_files, self._guards_network = guards_files, guards_network
        self._alias_folder: Path | None = None
        direct = [self._folder, *(path.resolve() for path in untouched)]
        for path in direct:
            if guards_files and self._cwd.is_relative_to(path):
                raise BadInput(f"the script's files cannot be protected inside alloclab's own {path}: run it elsewhere")
            path.parent.mkdir(parents=True, exist_ok=True)
        remove_tree(self._folder / HELD_BACK)
        self._layer = Layer(self._folder)
        self._layer.create(direct, guards_files=guards_files, guards_network=guards_network)
        self._there_before = set(os.listdir(self._folder))
        self._started_ns = time.time_ns()
        self._least_free_bytes = min(_LEFT_FREE_BYTES, shutil.disk_usage(self._folder).free // 2)

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """The whole environment of the job's first process."""
        preload = f"{self._preloadable_library()}:{inherited.get('LD_PRELOAD', '')}".rstrip(":")
        offline = _OFFLINE if self._guards_network else {"WANDB_MODE": "disabled"} if self._guards_files else {}
        return {**inherited, **offline, "LD_PRELOAD": preload, "ALLOCLAB_REHEARSAL": str(self._layer.root)}

    def leave_for_others(self, folder: Path) -> None:
        """What the job wrote, as links, for `start_from`."""
        with contextlib.suppress(shutil.Error):  # a socket or the like, which another rank cannot use
            _link_changes(self._layer, Layer(folder))

    def start_from(self, folder: Path) -> None:
        _link_changes(Layer(folder), self._layer)

    def why_disk_is_full(self) -> str | None:
        """Set once the job must be ended, before it takes the room that the user's other work needs."""
        if not self._guards_files or shutil.disk_usage(self._folder).free >= self._least_free_bytes:
            return None
        return (
            f"the disk is nearly full: the job was stopped when less than {format_bytes(self._least_free_bytes)} was "
            f"free under {self._folder}, and what it wrote was deleted. Free some space, or have it save less"
        )

    def kill_orphans(self) -> None:
        kill_processes_of(self._layer)

    def finish(self, *, keeps_changes: bool) -> list[str]:
        """Returns notes. Call it once all of the job's processes are dead."""
        try:
            return self._sort_out(keeps_changes)
        finally:
            self.discard()

    def discard(self) -> None:
        discard(self._layer)
        if self._alias_folder:
            remove_tree(self._alias_folder)

    def _take_in_strays(self) -> None:
        """The stage's own folder bypasses the layer, and the job may have been told to write there too."""
        for name in set(not_of_a_trial(self._folder)) - self._there_before if self._guards_files else ():
            upper = self._layer.root / "upper" / self._folder.relative_to("/")
            upper.mkdir(parents=True, exist_ok=True)
            (self._folder / name).rename(upper / name)

    def _sort_out(self, keeps_changes: bool) -> list[str]:
        self._take_in_strays()
        scrubber = JobScrubber(self._layer)
        reads = self._layer.entries("reads", "\0")
        reads = [path for path in reads if not scrubber.finds_any(os.fsencode(path)) or os.path.lexists(path)]
        save_inputs(self._folder / INPUTS, reads, self._started_ns)
        written = self._layer.changes()
        downloads = keep_downloads(self._layer, written)
        notes = [f"the job's downloads are kept in {os.path.commonpath(downloads)}"] if downloads else []
        if keeps_changes:
            changes = {path: stored for path, stored in written.items() if _is_worth_keeping(path, stored)}
            notes += hold_back(changes, self._folder, self._cwd, scrubber)
            if deleted := [path for path in self._layer.deletions() if path not in written]:
                notes.append(f"left in place, though the job deleted or moved them: {listed(deleted, self._cwd)}")
        return list(map(scrubber.text, notes))

    def _preloadable_library(self) -> Path:
        library = library_path("rehearsal")
        if _PRELOAD_SEPARATORS.isdisjoint(str(library)):
            return library
        if not _PRELOAD_SEPARATORS.isdisjoint(tempfile.gettempdir()):
            raise BadInput(f"both {library} and TMPDIR have a space, colon or $ in them: set TMPDIR to a plain path")
        self._alias_folder = self._alias_folder or Path(tempfile.mkdtemp(prefix="alloclab-"))
        return Path(shutil.copy(library, self._alias_folder))


def _link_changes(source: Layer, target: Layer) -> None:
    shutil.copytree(
        source.root / "upper", target.root / "upper", symlinks=True, copy_function=os.link, dirs_exist_ok=True
    )


def _is_worth_keeping(path: Path, stored: Path) -> bool:
    """Downloads have left the layer by now. A lock is all that remains of one."""
    is_a_hubs_lock = ".locks" in path.parts or ("blobs" in path.parts and path.suffix == ".lock")
    if not os.path.lexists(stored) or is_a_hubs_lock or "__pycache__" in path.parts:
        return False
    is_readable = os.path.isfile(path) and os.access(path, os.R_OK)
    return stored.is_symlink() or not (is_readable and filecmp.cmp(stored, path, shallow=False))


def is_protected() -> bool:
    """Whether the kernel stops this process's calls, as the preloaded library found by trying one."""
    is_active = getattr(ctypes.CDLL(None), "alloclab_rehearsal_is_active", None)
    return is_active is not None and bool(is_active())
