"""The files in a trial's folder."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1  # of result.json

SPEC, RESULT, CONFIG, PROGRESS, LOG = "spec.json", "result.json", "config.yaml", "progress.jsonl", "trial.log"
TRACE, PLAN, PICTURE = "trace.zip", "plan.zip", "memory.png"
ENDED = ".ended"  # holds the trial's fingerprint, once its result is final
SWEEP, REPORT, TABLE = "sweep.json", "report.html", "report.csv"  # in a sweep's folder

Result = dict[str, Any]


def write_json(path: Path, data: Any) -> None:
    """Whole or not at all, whenever the process is killed."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_text(json.dumps(data, indent=2, allow_nan=False) + "\n")
    partial.replace(path)


def without_unknowns(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: without_unknowns(value) for key, value in data.items() if value is not None}
    return data


def write_result(folder: Path, result: Result) -> Result:
    """What is not known is absent, never 0 or null."""
    result = without_unknowns({"format_version": FORMAT_VERSION, "status": result["status"], **result})
    write_json(folder / RESULT, result)
    return result


def read_result(folder: Path) -> Result | None:
    try:
        return json.loads((folder / RESULT).read_bytes())
    except FileNotFoundError:
        return None


def read_progress(folder: Path, offset: int = 0) -> tuple[list[dict[str, Any]], int]:
    """The whole lines past `offset`, and the offset after them."""
    try:
        with (folder / PROGRESS).open("rb") as file:
            file.seek(offset)
            whole = file.read().rpartition(b"\n")[0]
    except FileNotFoundError:
        whole = b""
    return [json.loads(line) for line in whole.splitlines()], offset + len(whole) + bool(whole)
