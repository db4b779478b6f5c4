"""Lets the same command pick up a sweep that was interrupted, or whose results missed the store.

While a sweep is unfinished, a small file names its folder. The file's name is the fingerprint of every trial, so
other code, settings or input never find it.
"""

from __future__ import annotations

import itertools
import json
import shutil
import uuid
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from .files import ENDED, Result, read_result, write_json
from .fingerprint import fingerprint, spec_fingerprint
from .plan import Plan, Trial

_FOLDER = Path("multirun", ".unfinished")


class Ledger:
    def __init__(self, plan: Plan) -> None:
        self._plan, self.sweep_id = plan, uuid.uuid4().hex
        self.finished: list[tuple[Trial, Result]] = []  # by an earlier attempt, now in this one's folders
        self._lock: FileLock | None = None
        self._path: Path | None = None

    def __enter__(self) -> Self:
        if not self._plan.sweep_folder:
            return self
        self._keys = {trial.folder: spec_fingerprint(trial.spec) for trial in self._plan.trials}
        key = fingerprint(self._plan.experiment, list(self._keys.values()))
        _FOLDER.mkdir(parents=True, exist_ok=True)
        for copy in itertools.count():  # the same sweep may be running right now, and is then left alone
            path = (_FOLDER / f"{key}-{copy}.json").absolute()
            try:
                (lock := FileLock(path.with_suffix(".lock"))).acquire(blocking=False)
            except Timeout:
                continue
            self._lock, self._path = lock, path
            if path.exists():
                self._take_over(json.loads(path.read_bytes()))
            write_json(path, {"sweep_id": self.sweep_id, "folders": [str(each.folder) for each in self._plan.trials]})
            break
        return self

    def _take_over(self, earlier: dict) -> None:
        self.sweep_id = earlier["sweep_id"]
        for trial, folder in zip(self._plan.trials, map(Path, earlier["folders"]), strict=True):
            # Another sweep may since have been given the same folder, so the mark says whose result it is.
            marked = (folder / ENDED).exists() and (folder / ENDED).read_text() == self._keys[trial.folder]
            if marked and (result := read_result(folder)) and result["status"] in ("ok", "oom"):
                if folder != trial.folder:
                    shutil.copytree(folder, trial.folder, dirs_exist_ok=True)
                self.finished.append((trial, result))

    def note_ended(self, trial: Trial) -> None:
        if self._path:
            (trial.folder / ENDED).write_text(self._keys[trial.folder])

    def forget(self) -> None:
        """The sweep is complete, so the same command starts a new one."""
        if self._path:
            self._path.unlink()

    def __exit__(self, *_: object) -> None:
        if self._lock:
            self._lock.release()
