"""The files in a trial's folder."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from ...devices.whole_file import whole_file
from ...probe.capture import PROGRESS
from .result import Result, Sample, without_unknowns
from .result_shape import is_result, is_sample

SPEC, RESULT, CONFIG, LOG = "spec.json", "result.json", "config.yaml", "trial.log"
TRACE, PLAN, PICTURE, PAGE = "trace.zip", "plan.zip", "memory.png", "memory.html"
RUN = ".alloclab-run"  # from a worker to its parent
INPUTS = ".inputs"  # what a user's job read, and how it found each
ENDED = ".ended"  # holds the trial's fingerprint, once its result is final
LEFT = ".left-node"  # once a launcher's job has written its final result
CHECKSUMS = "line_checksums.json"  # of each source line's text, by "FILE:LINE"
HELD_BACK, LAYER = "held-back", "rehearsal-layer"
UNCAPPED, REPLAY, OTHER_SIDE, CURES = "uncapped", "replay", "other-side", "cures"  # of the other runs
RANKS = "ranks"  # has a folder for each rank but the fullest
SHARED_BY_RANKS = ".shared"  # in it while they run: their mail, and the files that the first one wrote
SWEEP, REPORT, TABLE = "sweep.json", "report.html", "report.csv"  # in a sweep's folder


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "alloclab"


def write_json(path: Path, data: Any) -> None:
    with whole_file(path) as partial:
        partial.write_text(json.dumps(data, indent=2, allow_nan=False) + "\n")


def parse_json(data: bytes | str) -> Any:
    """Without its null fields. None if it is not JSON."""
    try:
        return without_unknowns(json.loads(data))
    except (ValueError, RecursionError):
        return None


def read_json(path: Path) -> Any:
    """Without its null fields. None if the file cannot be read, or is not JSON."""
    try:
        return parse_json(path.read_bytes())
    except (OSError, ValueError):
        return None


def write_result(folder: Path, result: Result) -> Result:
    write_json(folder / RESULT, result)
    return result


def read_result(folder: Path) -> Result | None:
    """None if it is absent or damaged."""
    result = read_json(folder / RESULT)
    return result if is_result(result) else None


def read_progress(folder: Path, offset: int = 0) -> tuple[list[Sample], int]:
    """The samples on whole lines past `offset`, without damaged ones, and the offset after them."""
    try:
        with (folder / PROGRESS).open("rb") as file:
            file.seek(offset)
            whole, line_end, _ = file.read().rpartition(b"\n")
    except OSError:
        return [], offset
    return list(filter(is_sample, map(parse_json, whole.splitlines()))), offset + len(whole) + len(line_end)


def shared_by_ranks(folder: Path, ranks_before: list[int]) -> Path:
    """From the folder of any one of them."""
    return (folder.parent if ranks_before else folder / RANKS) / SHARED_BY_RANKS
