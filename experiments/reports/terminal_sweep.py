"""What the terminal says at the end of a sweep, laid out for its width."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.cells import cell_len
from rich.console import Console

from .findings import MOST_COLUMNS, Recommendation, allocators_side_by_side, verdict_of
from .sweep_data import Sweep
from .tables import Grid, grid_of, sources, trial_table
from .terminal import row, say

_GAP = "  "
_DROPPED_FIRST = ("steps run", "ranks", "page moves", "managed", "least budget", "reserved", "time", "need", "live")
_LONGEST_CELL = 40


def print_sweep(sweep: Sweep, recommendations: Sequence[Recommendation]) -> None:
    width = Console().width
    if len(sweep.rows) > 1:
        layouts = list(_layouts(sweep))
        title, lines = next((each for each in layouts if max(map(cell_len, each[1])) <= width), layouts[-1])
        say("\n", (title, "bold"), "\n", (sources(sweep), "dim"))
        _print_lines(lines)
    if 1 < len((allocators := allocators_side_by_side(sweep)).rows) < len(sweep.rows):
        _print_lines(_lines([allocators.columns], allocators.rows))
    for each in recommendations:
        say((f"{each.job or 'Recommended'}: ", "bold"), each.text)
        if each.command:
            say((f"  {each.command}", "cyan"))
        if each.to_paste:
            row("to use", each.to_paste)
        if each.remedy:
            row("remedy", each.remedy)
        for doubt in each.row.doubts if each.row else ():
            row("doubt", doubt)


def _layouts(sweep: Sweep) -> Iterator[tuple[str, list[str]]]:
    """Titles and lines, the best first and the narrowest last: maps with ever fewer columns, then lists."""
    key_to_marks = " (? marks doubts)" if any(each.doubts for each in sweep.rows) else ""
    for most_columns in range(MOST_COLUMNS, 1, -1):
        if grid := grid_of(sweep, most_columns):
            title = f"What fits, with {' and '.join(grid.across)} across"
            yield title, _grid_lines(grid, short=False)
            yield title + key_to_marks, _grid_lines(grid, short=True)
    table = trial_table(sweep)
    for count in range(len(_DROPPED_FIRST) + 1):
        kept = table.only([index for index, name in enumerate(table.columns) if name not in _DROPPED_FIRST[:count]])
        yield "What fits", _lines([kept.columns], kept.rows)
        outcome = kept.columns.index("outcome")
        shorter = [
            [*cells[:outcome], verdict_of(each.result, short=True), *cells[outcome + 1 :]]
            for cells, each in zip(kept.rows, sweep.rows, strict=True)
        ]
        yield "What fits" + key_to_marks, _lines([kept.columns], shorter)


def _grid_lines(grid: Grid, *, short: bool) -> list[str]:
    heads = [[""] * len(grid.down) + list(level) for level in zip(*grid.columns, strict=True)]
    heads[-1][: len(grid.down)] = grid.down
    body = []
    for values, cells in grid.lines.items():
        body.append([*values, *(verdict_of(cell.result, short=short) if cell else "" for cell in cells)])
    return _lines(heads, body)


def _one_line(text: str) -> str:
    text, half = " ".join(text.split()), _LONGEST_CELL // 2 - 2
    return text if len(text) <= _LONGEST_CELL else f"{text[:half]}...{text[-half:]}"


def _lines(heads: list[list[str]], body: list[list[str]]) -> list[str]:
    """Aligned columns, with a rule under the heads. No cell is ever broken over lines."""
    rows = [list(map(_one_line, cells)) for cells in heads + body]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    rows.insert(len(heads), ["-" * width for width in widths])
    padded = (
        [cell + " " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True)] for cells in rows
    )
    return [(_GAP + _GAP.join(cells)).rstrip() for cells in padded]


def _print_lines(lines: Sequence[str]) -> None:
    say("\n".join(lines), "\n")
