"""What one run held at its peak, read from a trial's folder or from a recording."""

from __future__ import annotations

import linecache
import zlib
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import yaml

from ...traces.diagnose import source_frames
from ...traces.format import Frame, Kind, Trace, TraceError
from ...traces.formats.readers import read_trace
from ...traces.kinds import bytes_by_kind, peak_event
from ...trials.conclusion import Conclusion
from ...trials.errors import BadInput
from ...trials.records.files import (
    CHECKSUMS,
    CONFIG,
    RESULT,
    SWEEP,
    TRACE,
    UNCAPPED,
    read_json,
    read_result,
    write_json,
)
from ...trials.records.result import Result
from ..config.trials import flatten
from ..reports.terminal import device_of
from .moved_lines import Traits

Frames = tuple[Frame, ...]  # the line that allocated, and the one that led there


@dataclass(frozen=True)
class Peak:
    source: str  # in words
    live_bytes: int
    by_kind: dict[str, int] = field(default_factory=dict)
    by_line: dict[Frames, int] = field(default_factory=dict)  # empty without a trace
    traits: dict[Frame, Traits] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    least_line_bytes: int = 0  # lines that hold less are left out of `by_line`


def read_peak(path: Path, device_index: int | None = None) -> Peak:
    if path.name in (RESULT, TRACE) and (path.parent / RESULT).is_file():
        path = path.parent
    try:
        return peak_of_trial(path) if path.is_dir() else _of_recording(read_trace(path, device_index))
    except TraceError as error:
        raise BadInput(f"{path}: {error}") from error


def peak_of_trial(folder: Path) -> Peak:
    if (result := read_result(folder)) is None:
        hint = f": it is a sweep's, so name one of its trials, such as {folder / '0'}" * (folder / SWEEP).exists()
        raise BadInput(f"{folder} is not a trial's folder with a whole {RESULT}{hint}")
    run_folder, run = _whole_run(folder, result)
    if "peak_live_bytes" not in run:
        raise BadInput(f"{folder} has no peak: its trial ended as {result['status']}")
    conclusion = Conclusion.of(result)
    notes = conclusion.doubts
    if run is not result:
        notes.append("it ran out of memory, so its peak is that of the uncapped run")
    elif not conclusion.fits:
        notes.append(f"it ended as {result['status']}, so its peak is the one so far")
    if (run_folder / TRACE).exists():
        checksums = read_json(folder / CHECKSUMS)
        peak = _of_trace(Trace.load(run_folder / TRACE), checksums if isinstance(checksums, dict) else {})
    else:
        peak = Peak("", 0)
        notes.append("it has no trace, so kinds and source lines cannot be compared")
    source = device_of(result) if "device" in result else "a trial"
    if "allocator" in result:
        source += f", under {result['allocator']}" + " (model)" * (result.get("allocator_source") == "model")
    return replace(
        peak,
        source=source,
        live_bytes=run["peak_live_bytes"],
        by_kind=run.get("peak_by_kind", peak.by_kind),
        settings=_settings(folder),
        versions=result.get("versions", {}),
        notes=notes,
    )


def keep_checksums(folder: Path, result: Result) -> None:
    """Call as a user's job ends, while its source is as it ran. The text itself is not kept, as it may hold secrets."""
    path = _whole_run(folder, result)[0] / TRACE
    if not Conclusion.of(result).is_decided or not path.exists():
        return
    lines = {frame[:2] for stack in Trace.load(path).sites for frame in source_frames(stack)}
    linecache.checkcache()
    texts = {f"{file}:{number}": linecache.getline(file, number).strip() for file, number in sorted(lines)}
    checksums = {line: f"{zlib.crc32(text.encode()):08x}" for line, text in texts.items() if text}
    write_json(folder / CHECKSUMS, checksums)


def _whole_run(folder: Path, result: Result) -> tuple[Path, Result]:
    """After an OOM, the uncapped run, since the measured run never reached its peak."""
    if "uncapped" in result.get("oom", {}) and (uncapped := read_result(folder / UNCAPPED)):
        return folder / UNCAPPED, uncapped
    return folder, result


def _settings(folder: Path) -> dict[str, Any]:
    """Empty for a trial that was run from its spec alone."""
    try:
        config = yaml.safe_load((folder / CONFIG).read_bytes())
    except (OSError, yaml.YAMLError):
        return {}
    return flatten(config) if isinstance(config, dict) else {}


def _of_recording(trace: Trace) -> Peak:
    settings = flatten({"allocator": trace.allocator, "allocator_options": trace.allocator_options})
    notes = ["it ends in an OOM, so its peak is the one so far"] if trace.final_oom is not None else []
    return replace(_of_trace(trace, {}), settings=settings, notes=notes)


def _of_trace(trace: Trace, checksums: dict[str, Any]) -> Peak:
    index = peak_event(trace)
    live, allocated = _by_site(trace, trace.live_before(index)), _by_site(trace, trace.events[trace.where(Kind.ALLOC)])
    by_line: Counter[Frames] = Counter()
    traits: dict[Frame, Traits] = {}
    for site in np.flatnonzero(allocated):
        stack = trace.sites[site]
        frames = source_frames(stack)
        if live[site]:
            by_line[tuple(map(_portable, frames))] += int(live[site])
        for frame in frames:
            checksum = checksums.get(f"{frame[0]}:{frame[1]}")
            known = traits.setdefault(_portable(frame), Traits(checksum if isinstance(checksum, str) else None))
            known.allocated_bytes += int(allocated[site])
            if stack[0] != frame:
                known.reaches.add(stack[0][2])
    return Peak(trace.source, trace.peak_live_bytes, bytes_by_kind(trace, index), dict(by_line), traits)


def _by_site(trace: Trace, events: np.ndarray) -> np.ndarray:
    return np.bincount(events["site"], events["bytes"].astype(float), len(trace.sites))


def _portable(frame: Frame) -> Frame:
    """With the file as it is shown, which is the same in any checkout or environment."""
    return "/".join(PurePath(frame[0]).parts[-2:]).lstrip("/"), frame[1], frame[2]
