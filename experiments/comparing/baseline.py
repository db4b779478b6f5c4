"""A peak as a small JSON file to commit: one setting or source line to a line of text, and nothing of the machine."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from ...devices.units import format_bytes
from ...devices.whole_file import whole_file
from ...trials.errors import BadInput
from .moved_lines import Traits
from .peak import Peak

_MOST_FILE_BYTES = 4 << 20
_LEAST_SHARE = 0.001  # of the peak, for a line to be listed


class _Line(BaseModel):
    bytes: int
    at: list[tuple[str, int, str, str | None]]  # file, line, function, and a checksum of the line's text


class _Baseline(BaseModel):
    alloclab_baseline: Literal[1]  # the format's version
    peak_live_bytes: int
    source: str
    settings: dict[str, Any]
    versions: dict[str, str]
    by_kind: dict[str, int]
    by_line: list[_Line]


def write_baseline(path: Path, peak: Peak) -> None:
    least_bytes = peak.live_bytes * _LEAST_SHARE
    lines = [
        {"bytes": size, "at": [[*frame, peak.traits[frame].checksum] for frame in frames]}
        for frames, size in sorted(peak.by_line.items(), key=lambda item: (-item[1], item[0]))
        if size >= least_bytes
    ]
    head = {
        "alloclab_baseline": 1,
        "peak_live": format_bytes(peak.live_bytes),
        "peak_live_bytes": peak.live_bytes,
        "source": peak.source,
        "settings": peak.settings,
        "versions": peak.versions,
        "by_kind": peak.by_kind,
    }
    rows = ",\n".join(f"    {json.dumps(line)}" for line in lines)
    fields = json.dumps(head, indent=2).removesuffix("\n}")
    with whole_file(path.resolve()) as partial:
        partial.write_text(f'{fields},\n  "by_line": [\n{rows}\n  ]\n}}\n')


def read_baseline(path: Path) -> Peak:
    if not path.is_file():
        raise BadInput(f"there is no baseline {path}: add --update to write it")
    if path.stat().st_size > _MOST_FILE_BYTES:
        raise BadInput(f"{path} is not a baseline: it is over {format_bytes(_MOST_FILE_BYTES)}")
    try:
        stored = _Baseline.model_validate(json.loads(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        first = error.errors()[0] if isinstance(error, ValidationError) else None
        why = f"{'.'.join(map(str, first['loc']))}: {first['msg']}" if first else str(error)
        raise BadInput(f"{path} is not a whole baseline ({why}): remove it, and write it with --update") from error
    return Peak(
        stored.source,
        stored.peak_live_bytes,
        stored.by_kind,
        {tuple(frame[:3] for frame in line.at): line.bytes for line in stored.by_line},
        {frame[:3]: Traits(frame[3]) for line in stored.by_line for frame in line.at},
        stored.settings,
        stored.versions,
        least_line_bytes=int(stored.peak_live_bytes * _LEAST_SHARE),
    )
