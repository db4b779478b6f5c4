"""Makes a sweep's report from its folder."""

from __future__ import annotations

import base64
import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from ...devices.whole_file import whole_file
from ...traces.format import TraceError
from ...trials.records.figures import least_budget_bytes
from ...trials.records.files import REPORT, TABLE, TRACE
from ..config.trials import flatten
from .charts import memory_against_time, peaks_by_kind
from .effects import effects_of, heading_of
from .recommendations import Recommendation, recommendations_of
from .sweep_data import Row, Sweep, read_sweep
from .tables import (
    allocators_side_by_side,
    grid_of,
    layers_of,
    outcome_of,
    sources,
    trial_table,
)
from .terminal import device_of, printable, row, say, summary_rows
from .terminal_sweep import print_sweep
from .trial_picture import draw_trial

_COLUMNS_IN_A_FRAME = 4  # of a map, where MLflow shows the page
_LISTS = ("doubts", "doubt_codes", "inexact", "refused_connections")


def build_report(folder: Path) -> list[Path]:
    """Prints it, and returns the files written."""
    sweep = read_sweep(folder)
    recommendations = recommendations_of(sweep)
    warnings = [f"{path} is damaged, so that trial is left out" for path in sweep.damaged]
    pictures = [_picture(each.folder, warnings) for each in sweep.rows]
    with whole_file(folder / REPORT) as partial:
        partial.write_text(printable(_page(sweep, recommendations, pictures, warnings)), "utf-8")
    with whole_file(folder / TABLE) as partial:
        _write_csv(sweep, [each.row for each in recommendations], partial)
    for warning in warnings:
        say(("warning: ", "yellow"), warning, stderr=True)
    print_sweep(sweep, recommendations)
    row("report", str(folder / REPORT))
    return [folder / REPORT, folder / TABLE]


def sweep_answer(folder: Path) -> dict[str, Any]:
    """What `--json` prints."""
    sweep = read_sweep(folder)
    return {
        "trials": [each.result | {"params": each.params, "folder": str(each.folder)} for each in sweep.rows],
        "recommended": [sweep.rows.index(each.row) for each in recommendations_of(sweep) if each.row],
        "no_effect": [effect.key for effect in effects_of(sweep) if effect.is_none],
    }


def _picture(folder: Path, warnings: list[str]) -> Path | None:
    try:
        return draw_trial(folder)
    except TraceError:
        warnings.append(f"{folder / TRACE} is damaged, so that trial has no picture")
        return None


def _page(
    sweep: Sweep, recommendations: Sequence[Recommendation], pictures: Sequence[Path | None], warnings: Sequence[str]
) -> str:
    template = jinja2.Environment(autoescape=True).from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    chosen = [each.row for each in recommendations if each.row]
    return template.render(
        sweep=sweep,
        devices=dict.fromkeys(device_of(each.result) for each in sweep.rows if "device" in each.result),
        recommendations=recommendations,
        chosen=chosen,
        effects=effects_of(sweep),
        effects_heading=heading_of(sweep),
        sources=sources(sweep),
        grid=grid_of(sweep, _COLUMNS_IN_A_FRAME) or grid_of(sweep),
        layers=layers_of(sweep),
        table=trial_table(sweep),
        peaks=peaks_by_kind(sweep),
        chart=memory_against_time(sweep, chosen),
        allocators=allocators_side_by_side(sweep),
        trials=[(each, picture, summary_rows(each.result)) for each, picture in zip(sweep.rows, pictures, strict=True)],
        warnings=warnings,
        outcome_of=outcome_of,
        png=lambda data: f"data:image/png;base64,{base64.b64encode(data).decode()}",
    )


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    text = value if isinstance(value, int | float) else printable(str(value))
    return f"'{text}" if isinstance(text, str) and text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def _write_csv(sweep: Sweep, chosen: Sequence[Row | None], path: Path) -> None:
    records = []
    for each in sweep.rows:
        fields = {key: value for key, value in flatten(dict(each.result)).items() if not isinstance(value, list)}
        settings = {f"config.{key}": each.params.get(key, "") for key in sweep.varying}
        caveats = {key: "; ".join(each.result.get(key, ())) for key in _LISTS}
        holders = "; ".join(f"{one['bytes']} {one['line']}" for one in each.result.get("peak_holders", ()))
        derived = {"least_budget_bytes": least_budget_bytes(each.result), "recommended": int(each in chosen)}
        derived = {key: value for key, value in derived.items() if value is not None}
        words = {"outcome": outcome_of(each.result)} | caveats | {"peak_holders": holders}
        records.append({"trial": each.name} | settings | fields | derived | words)
    with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for record in records for key in record)))
        writer.writeheader()
        writer.writerows({key: _cell(value) for key, value in record.items()} for record in records)
