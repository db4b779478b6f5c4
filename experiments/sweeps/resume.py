"""Lets the same command pick up a sweep that was interrupted, or whose results missed the store.

While a sweep is unfinished, a small file names its folder. The file's name is the fingerprint of every trial, so
other code, settings or input never find it.
"""

from __future__ import annotations

import itertools
import logging
import os
import shutil
import uuid
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from ...devices.whole_file import whole_file
from ...traces.format import Trace, TraceError
from ...trials.conclusion import Conclusion
from ...trials.records.files import ENDED, INPUTS, TRACE, read_json, read_result, write_json
from ...trials.records.fingerprint import fingerprint, spec_fingerprint
from ...trials.records.result import Result
from ...trials.records.result_shape import is_sentences
from ...trials.rehearsal.inputs import changed_input
from ..config.trials import Trial, TrialSet
from .mlflow_store import is_sweep_id

_FOLDER = Path("multirun", ".unfinished")

_log = logging.getLogger(__name__)


def _movable(folder: Path) -> str:
    """Relative if it is inside the project, which may be moved before the sweep is resumed."""
    return os.path.relpath(folder) if folder.is_relative_to(Path.cwd()) else str(folder)


def _is_record(data: Any, trials: int) -> bool:
    if not isinstance(data, dict) or not is_sweep_id(data.get("sweep_id")):
        return False
    return is_sentences(data.get("folders")) and len(data["folders"]) == trials


def _is_marked(folder: Path, key: str) -> bool:
    """Another sweep may since have been given the same folder, so the mark says whose result it is."""
    return os.path.isfile(folder / ENDED) and (folder / ENDED).read_bytes() == key.encode()


def _has_damaged_trace(folder: Path) -> bool:
    try:
        if (folder / TRACE).exists():
            Trace.load(folder / TRACE)
    except TraceError:
        return True
    return False


class Ledger:
    def __init__(self, trial_set: TrialSet) -> None:
        self._trial_set, self.sweep_id = trial_set, uuid.uuid4().hex
        self.finished: list[tuple[Trial, Result]] = []  # by an earlier attempt, now in this one's folders
        self.warnings: list[str] = []  # about what an earlier attempt left damaged or stale
        self._lock: FileLock | None = None
        self._path: Path | None = None

    def __enter__(self) -> Self:
        if not self._trial_set.sweep_folder:
            return self
        self._keys = {trial.folder: spec_fingerprint(trial.spec) for trial in self._trial_set.trials}
        key = fingerprint(self._trial_set.experiment, list(self._keys.values()))
        _FOLDER.mkdir(parents=True, exist_ok=True)
        for copy in itertools.count():  # the same sweep may be running right now, and is then left alone
            path = (_FOLDER / f"{key}-{copy}.json").absolute()
            try:
                (lock := FileLock(path.with_suffix(".lock"))).acquire(blocking=False)
            except Timeout:
                continue
            self._lock, self._path = lock, path
            if path.exists():
                self._take_over(read_json(path))
            folders = [_movable(each.folder) for each in self._trial_set.trials]
            write_json(path, {"sweep_id": self.sweep_id, "folders": folders})
            break
        return self

    def _take_over(self, earlier: Any) -> None:
        if not _is_record(earlier, len(self._trial_set.trials)):
            self.warnings.append("the record of an earlier attempt at this sweep is damaged, so every trial is run")
            return
        self.sweep_id = earlier["sweep_id"]
        for trial, name in zip(self._trial_set.trials, earlier["folders"], strict=True):
            if not _is_marked(folder := Path(name), self._keys[trial.folder]):
                continue
            if (result := read_result(folder)) is None or _has_damaged_trace(folder):
                self.warnings.append(f"the result or trace in {folder} is damaged, so {trial.name} is run again")
            elif not Conclusion.of(result).is_decided:
                _log.info("running %s again, since it did not end last time", trial.name)
            elif trial.spec.job and (changed := changed_input(folder / INPUTS)):
                self.warnings.append(f"{changed} has changed since {trial.name} ran, so it is run again")
            else:
                if folder.resolve() != trial.folder.resolve():
                    shutil.copytree(folder, trial.folder, dirs_exist_ok=True)
                _log.info("reusing the result of %s from %s", trial.name, folder)
                self.finished.append((trial, result))

    def note_ended(self, trial: Trial) -> None:
        if self._path:
            with whole_file(trial.folder / ENDED) as partial:
                partial.write_text(self._keys[trial.folder])

    def forget(self) -> None:
        """The sweep is complete, so the same command starts a new one."""
        if self._path:
            self._path.unlink(missing_ok=True)

    def __exit__(self, *_: object) -> None:
        if self._lock:
            self._lock.release()
