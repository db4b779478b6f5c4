"""A sweep's trials as a list and as a map. Each key, and where the figures came from, is named once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...devices.units import format_bytes
from .findings import MOST_COLUMNS, Table, map_axes, verdict_of
from .sweep_data import Row, Sweep

Values = tuple[str, ...]


@dataclass(frozen=True)
class Grid:
    down: list[str]  # keys
    across: list[str]
    columns: list[Values]  # of the keys across
    lines: dict[Values, list[Row | None]]  # by the values of the keys down


def values_of(row: Row, keys: Sequence[str]) -> Values:
    def shown(key: str) -> str:
        value = row.params.get(key, "")
        if key == "allocator" and row.result.get("allocator_source") == "model":
            return f"{value} (model)"
        return str(value).lower() if isinstance(value, bool) else str(value)

    return tuple(map(shown, keys))


def grid_of(sweep: Sweep, most_columns: int = MOST_COLUMNS) -> Grid | None:
    """None unless there are keys for both axes."""
    down, across = map_axes(sweep, most_columns)
    if not (down and across and sweep.rows):
        return None

    # Placed by the settings alone, since a trial that failed early does not say whether its allocator is a model.
    def place(row: Row, keys: Sequence[str]) -> Values:
        return tuple(str(row.params.get(key)) for key in keys)

    def heads(keys: Sequence[str]) -> dict[Values, Values]:
        found: dict[Values, Values] = {}
        for row in sweep.rows:
            found[place(row, keys)] = max(found.get(place(row, keys), ()), values_of(row, keys))
        return found

    cells = {(place(row, down), place(row, across)): row for row in sweep.rows}
    columns = heads(across)
    lines = {head: [cells.get((line, column)) for column in columns] for line, head in heads(down).items()}
    return Grid(down, across, list(columns.values()), lines)


def sources(sweep: Sweep) -> str:
    """Where the figures came from, such as "From: virtual GPU. Times: prefill and decode, estimated"."""
    bases = dict.fromkeys(row.basis for row in sweep.rows if row.basis)
    parts = [f"From: {', '.join(bases) or 'no device'}"]
    if "allocator" not in sweep.varying:
        parts += dict.fromkeys(row.allocator for row in sweep.rows if row.result.get("allocator_source") == "model")
    text = ", ".join(parts)
    times = _kinds_of_time(sweep)
    return f"{text}. Times: {times[0]}" if len(times) == 1 else text


def _kinds_of_time(sweep: Sweep) -> list[str]:
    return list(dict.fromkeys(_kind_of_time(row) for row in sweep.rows if row.seconds))


def _kind_of_time(row: Row) -> str:
    return f"{row.time_span}, {row.time_source}"


def _time(sweep: Sweep, row: Row) -> str:
    if not row.seconds:
        return ""
    return f"{row.seconds:.3g} s" + (f" ({_kind_of_time(row)})" if len(_kinds_of_time(sweep)) > 1 else "")


def _size(row: Row, key: str) -> str:
    """Empty for a trial that was cut short, whose peak so far would look lean."""
    ended = row.result["status"] in ("ok", "oom")
    return format_bytes(row.result[key]) if ended and key in row.result else ""


def figures_in_cell(sweep: Sweep, row: Row) -> str:
    if not row.fits:
        return ""
    live = f"live {_size(row, 'peak_live_bytes')}" if "peak_live_bytes" in row.result else ""
    need = f"need {row.result['need']:.3f}" if "need" in row.result else ""
    return ", ".join(filter(None, [live, need, _time(sweep, row)]))


def _figures(sweep: Sweep, row: Row) -> dict[str, str]:
    result = row.result
    return {
        "outcome": verdict_of(result),
        "live": _size(row, "peak_live_bytes"),
        "reserved": _size(row, "peak_reserved_bytes"),
        "least budget": _size(row, "min_budget_bytes"),
        "need": f"{result['need']:.3f}" if "need" in result else "",
        "time": _time(sweep, row),
        "managed": _size(row, "managed_bytes"),
        "page moves": f"{result['page_moves']:,}" if "page_moves" in result else "",
        "ranks": str(result.get("world_size", "")),
        "steps run": str(result.get("steps", "")),
    }


def trial_table(sweep: Sweep) -> Table:
    """A line for each trial: the swept keys, then the figures that any trial has."""
    figures = [_figures(sweep, row) for row in sweep.rows]
    lines = [[*values_of(row, sweep.varying), *each.values()] for row, each in zip(sweep.rows, figures, strict=True)]
    return Table([*sweep.varying, *figures[0]], lines).without_empty_columns() if lines else Table([], [])
