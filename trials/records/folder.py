"""What alloclab itself keeps in a trial's or a sweep's folder. It writes over nothing else."""

from __future__ import annotations

import os
from fnmatch import fnmatchcase
from pathlib import Path

from ...probe.capture import PROGRESS
from ..errors import BadInput
from ..listing import first_few
from . import files
from .spec import read_spec

_OF_A_TRIAL = (
    *(files.SPEC, files.RESULT, files.CONFIG, files.LOG, PROGRESS, files.TRACE, files.PLAN, files.PICTURE),
    *(files.PAGE, files.CHECKSUMS, files.INPUTS, files.ENDED, files.LEFT, files.RANKS, files.HELD_BACK, files.LAYER),
    *(files.UNCAPPED, files.REPLAY, files.OTHER_SIDE, files.CURES, "remedies"),
    "input-*.zip",  # a recording, as it was read
    ".alloclab-*",
    ".*.[0-9]*",  # half of one of these, if a process was killed while it wrote
    ".hydra",
)
_OF_A_SWEEP = (files.SWEEP, files.REPORT, files.TABLE, "multirun.yaml")


def not_of_a_trial(folder: Path) -> list[str]:
    return [name for name in sorted(os.listdir(folder)) if not any(fnmatchcase(name, each) for each in _OF_A_TRIAL)]


def require_trials_folder(folder: Path) -> None:
    """A job's writes there are not held back, and its own files may have the names of ours."""
    if not folder.is_dir():
        return
    if others := not_of_a_trial(folder) if _has_held_a_trial(folder) else sorted(os.listdir(folder)):
        raise _refusal(folder, others, "trial")


def require_sweeps_folder(folder: Path) -> None:
    earlier = files.read_json(folder / files.SWEEP)
    if isinstance(earlier, dict) and {"format_version", "command", "trials"} <= earlier.keys():
        return
    if others := [name for name in _OF_A_SWEEP if os.path.lexists(folder / name)]:
        raise _refusal(folder, others, "sweep")


def _has_held_a_trial(folder: Path) -> bool:
    try:
        read_spec(folder)
    except BadInput:
        return files.read_result(folder) is not None
    return True


def _refusal(folder: Path, names: list[str], kind: str) -> BadInput:
    listed = first_few(names, 3)
    return BadInput(
        f"{folder} holds {listed}, which no earlier {kind} made. A {kind} there could write over your files: give it a "
        "new or empty folder"
    )
