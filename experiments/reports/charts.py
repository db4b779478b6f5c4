"""A whole sweep's charts, as PNGs. Names go in legends and on axes, since among the points they would overlap."""

from __future__ import annotations

import io
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ...devices.units import GIB
from .measures import SAME, TIMES, Time
from .recommendations import by_job, frontier
from .sweep_data import Row, Sweep, grouped
from .tables import values_of
from .trial_picture import colour_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_PANELS, _MOST_NAMED, _MOST_BARS = 8, 8, 48
_BESIDE = {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "fontsize": 8, "frameon": False}


def memory_against_time(sweep: Sweep, chosen: Sequence[Row]) -> bytes | None:
    """A panel for each job and each time in which its trials differ. Estimates and measurements never share one."""
    panels = {}
    for (job, all_rows), time in itertools.product(by_job(sweep).items(), TIMES):
        timed = [row for row in all_rows if time.seconds_of(row.result) and row.working_bytes]
        for basis, rows in grouped(timed, lambda row: row.time_basis).items():
            if any(max(values) > min(values) * SAME for values in _points(rows, time)):
                panels[f"{_plain(job, 90)} {time.name} ({basis})".strip()] = rows, time
    if not panels:
        return None
    shown = list(panels.items())[:_MOST_PANELS]
    figure = _figure(4.2 if len(shown) == 1 else 3.2 * len(shown))
    if len(shown) < len(panels):
        figure.suptitle(f"The first {len(shown)} of {len(panels)} panels")
    for number, (title, (rows, time)) in enumerate(shown, 1):
        axes = figure.add_subplot(len(shown), 1, number)
        axes.set_title(title, fontsize=10)
        _draw_panel(axes, rows, time, [key for key in sweep.varying if not key.startswith("allocator")], chosen)
    return _png(figure)


def _draw_panel(axes: Axes, rows: Sequence[Row], time: Time, keys: Sequence[str], chosen: Sequence[Row]) -> None:
    memory = "peak live without resident KV" if any("resident_kv_bytes" in row.result for row in rows) else "peak live"
    axes.set(xlabel=f"{memory}, GiB", ylabel=f"{time.name}, {time.unit}{time.per}")
    axes.plot(*_points(rows, time), "o", color="0.6", fillstyle="none", label="trials")
    if doubted := [row for row in rows if row.doubts]:
        axes.plot(*_points(doubted, time), "x", color="darkorange", markersize=9, label="with doubts")
    axes.step(*_points(best := frontier(rows, time), time), "k.-", where="post", linewidth=1, label="frontier")
    keys = [key for key in keys if len({values_of(row, [key]) for row in rows}) > 1]
    for row in best[:_MOST_NAMED]:
        axes.plot(
            *_points([row], time), "o", markersize=8, label=_plain(", ".join(values_of(row, keys)), 40) or row.allocator
        )
    recommended = _points([row for row in rows if row in chosen], time)
    axes.plot(*recommended, "*", color="red", fillstyle="none", markersize=18, label="recommended")
    axes.legend(title="\n".join(keys), title_fontsize=8, **_BESIDE)


def peaks_by_kind(sweep: Sweep) -> bytes | None:
    """A bar for each trial that knows what held its peak."""
    rows = [row for row in sweep.rows if row.result.get("peak_by_kind") and row.conclusion.is_decided]
    if not (shown := rows[:_MOST_BARS]):
        return None
    figure = _figure(1.7 + 0.24 * len(shown))
    axes, places, left = figure.add_subplot(), np.arange(len(shown)), np.zeros(len(shown))
    for kind in dict.fromkeys(kind for row in shown for kind in row.result["peak_by_kind"]):
        sizes = np.array([row.result["peak_by_kind"].get(kind, 0) / GIB for row in shown])
        if sizes.any():
            axes.barh(places, sizes, left=left, color=colour_of(kind), label=_plain(kind, 40))
        left += sizes
    for key, marker, name in (("min_budget_bytes", ".", "least cap"), ("cap_bytes", "|", "cap")):
        sizes = np.array([row.result.get(key, np.nan) / GIB for row in shown])
        if (sizes < 3 * left.max()).any():  # or it would squeeze the bars into a corner
            axes.plot(sizes, places, marker, color="black", markersize=9, label=name)
    names = [_plain(", ".join(values_of(row, sweep.varying)), 50) + ("" if row.fits else " (OOM)") for row in shown]
    axes.set_yticks(places, names, fontsize=8)
    axes.set(xlabel="GiB", xlim=(0, None), ylim=(len(shown) - 0.5, -0.5))
    part = f" (the first {len(shown)} of {len(rows)} trials)" if len(shown) < len(rows) else ""
    axes.set_title(f"by {', '.join(sweep.varying) or 'trial'}{part}", fontsize=10, loc="left")
    axes.legend(**_BESIDE)
    return _png(figure)


def _plain(text: str, longest: int) -> str:
    """A user's text, short and on one line. Matplotlib would read what is between dollar signs as maths."""
    text = " ".join(text.encode(errors="replace").decode().split())
    return (text if len(text) <= longest else f"...{text[3 - longest :]}").replace("$", r"\$")


def _points(rows: Sequence[Row], time: Time) -> tuple[list[float], list[float]]:
    times = [(time.seconds_of(row.result) or 0) * time.units_a_second for row in rows]
    return [(row.working_bytes or 0) / GIB for row in rows], times


def _figure(height_inches: float) -> Figure:
    from matplotlib.figure import Figure

    return Figure((11, height_inches), 90, layout="constrained")


def _png(figure: Figure) -> bytes:
    figure.savefig(png := io.BytesIO(), format="png")
    return png.getvalue()
