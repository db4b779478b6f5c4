"""What changed from one peak to another: by kind, by source line, and in settings and versions."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...devices.units import format_bytes
from ...traces.diagnose import line_of
from ...traces.kinds import kind_name
from ..reports.terminal import printable, row, say, wrapped
from .moved_lines import moved_lines
from .peak import Peak

# When one of these differs, so do most options of its group, which then say nothing more.
_CHOICES = ("device.name", "model.name", "allocator.backend", "runtime.schedule", "workload.kind")
_NOT_OF_THE_JOB = ("chunk", "jobs", "timeout_s", "mlflow.experiment")
_LINES_SHOWN = 10


@dataclass(frozen=True)
class Difference:
    """Each count of bytes is the new less the old, and the largest change comes first."""

    old: Peak
    new: Peak
    by_kind: dict[str, int]
    by_line: list[tuple[str, int]]
    settings: dict[str, tuple[Any, Any]]  # old and new; None where one is not set
    versions: dict[str, tuple[Any, Any]]

    @property
    def live_bytes(self) -> int:
        return self.new.live_bytes - self.old.live_bytes

    def to_json(self) -> dict[str, Any]:
        return {
            "peak_live_bytes": self.live_bytes,
            "by_kind": self.by_kind,
            "by_line": [{"line": line, "bytes": size} for line, size in self.by_line],
            "settings": self.settings,
            "versions": self.versions,
            "notes": [f"{name}: {note}" for name, peak in (("A", self.old), ("B", self.new)) for note in peak.notes],
        }


def compare(old: Peak, new: Peak) -> Difference:
    versions = _unequal(old.versions, new.versions) if old.versions and new.versions else {}
    return Difference(old, new, _by_kind(old, new), _by_line(old, new), _settings(old, new), versions)


def _largest_first(changes: Mapping[str, int]) -> list[tuple[str, int]]:
    return sorted(changes.items(), key=lambda item: (-abs(item[1]), -item[1], item[0]))


def _by_kind(old: Peak, new: Peak) -> dict[str, int]:
    if not (old.by_kind and new.by_kind):
        return {}
    names = {} if "weights" in old.by_kind and "weights" in new.by_kind else {"weights": "parameters"}
    changes = Counter({names.get(kind, kind): size for kind, size in new.by_kind.items()})
    changes.subtract({names.get(kind, kind): size for kind, size in old.by_kind.items()})
    return dict(_largest_first(changes))


def _by_line(old: Peak, new: Peak) -> list[tuple[str, int]]:
    """Under their new numbers. A line that the new run lacks keeps its old one, and says so."""
    if not (old.by_line and new.by_line):
        return []
    moved, changes = moved_lines(old.traits, new.traits), Counter()
    for frames, size in new.by_line.items():
        changes[line_of(frames)] += size
    for frames, size in old.by_line.items():
        mark = "" if all(frame in moved for frame in frames) else " (gone)"
        changes[line_of(frames if mark else [moved[frame] for frame in frames]) + mark] -= size
    return [(line, size) for line, size in _largest_first(changes) if abs(size) > old.least_line_bytes]


def _unequal(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    return {key: (old.get(key), new.get(key)) for key in {**old, **new} if old.get(key) != new.get(key)}


def _settings(old: Peak, new: Peak) -> dict[str, tuple[Any, Any]]:
    if not old.settings.keys() & new.settings.keys():  # as of a trial and a recording
        return {}
    unequal = _unequal(own_settings(old.settings), own_settings(new.settings))
    replaced = {key.partition(".")[0] for key in _CHOICES if key in unequal}
    return {key: values for key, values in unequal.items() if key in _CHOICES or key.partition(".")[0] not in replaced}


def own_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in _NOT_OF_THE_JOB}


def _signed(size: int) -> str:
    return f"{'-' if size < 0 else '+'}{format_bytes(abs(size))}"


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return shlex.join(map(str, value))
    return "unset" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def print_difference(difference: Difference, old_name: str, new_name: str) -> None:
    old, new, change = difference.old, difference.new, difference.live_bytes
    headline = f"peak live is the same, {format_bytes(new.live_bytes)}"
    if change:
        share = f" ({change / old.live_bytes:+.1%})" if old.live_bytes else ""
        ends = f"from {format_bytes(old.live_bytes)} to {format_bytes(new.live_bytes)}"
        headline = f"peak live {_signed(change)}{share}, {ends}"
    say((headline, "bold"))
    for name, peak in ((old_name, old), (new_name, new)):
        row(name, peak.source)
    if kinds := [f"{kind_name(kind)} {_signed(size)}" for kind, size in difference.by_kind.items() if size]:
        row("by kind", ", ".join(kinds))
    lines, rest = difference.by_line[:_LINES_SHOWN], difference.by_line[_LINES_SHOWN:]
    if rest:
        lines.append((f"({len(rest)} more lines)", sum(size for _, size in rest)))
    for number, (line, size) in enumerate(lines):
        head = f"  {'' if number else 'by line':<10} "
        text = wrapped(f"{head}{_signed(size):>11}  {printable(line)}", len(head) + 13)
        say((head, "dim"), text[len(head) :])
    for label, unequal in (("setting", difference.settings), ("version", difference.versions)):
        for key, (before, after) in unequal.items():
            row(label, f"{key}: {_shown(before)} -> {_shown(after)}")
    for name, peak in ((old_name, old), (new_name, new)):
        for note in peak.notes:
            row("note", f"{name}: {note}")
