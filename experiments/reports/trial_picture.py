"""`memory.png`: one trial's live memory by kind, above the source lines whose blocks come and go."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ...devices.units import GIB, MIB, format_bytes
from ...devices.whole_file import whole_file
from ...traces.format import Trace
from ...traces.kinds import kind_name
from ...trials.conclusion import Conclusion
from ...trials.listing import shortened
from ...trials.records.files import PICTURE, read_result
from ...trials.records.result import Result
from .blocks import Blocks
from .colours import FAILED, FREE, LINE_COLOURS, OTHER_LINES, kind_colour
from .terminal import device_of, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLUMNS, _MOST_LINES, _LONGEST_LINE = 600, 9, 64
_CHARACTERS_ACROSS = 70  # of the phases' names
_BESIDE = {"loc": "upper left", "bbox_to_anchor": (1.02, 1), "frameon": False, "fontsize": 8, "alignment": "left"}

Layer = tuple[np.ndarray, str, str]  # which blocks, their colour and their name


def draw_trial(folder: Path) -> Path | None:
    """None if the trial left nothing to draw. Raises TraceError if the trace is damaged."""
    result = read_result(folder)
    if not (result and (blocks := Blocks.of_trial(folder, result))):
        return None
    from matplotlib.figure import Figure

    figure = Figure((11, 5.2), 90)
    figure.subplots_adjust(0.065, 0.09, 0.56, 0.88, hspace=0.1)
    figure.suptitle(_title(result), x=0.065, ha="left", fontsize=10, parse_math=False)
    above, below = figure.subplots(2, sharex=True)
    events = blocks.fullest_events(_COLUMNS)
    _draw_kinds(above, blocks, events)
    _draw_lines(below, blocks, events)
    _mark_phases(blocks.trace, above, below)
    with whole_file(folder / PICTURE) as partial:
        figure.savefig(partial, format="png")
    return folder / PICTURE


def _title(result: Result) -> str:
    modelled = " (model)" if result.get("allocator_source") == "model" else ""
    where = f" on {device_of(result)}" if "device" in result else ""
    return f"{Conclusion.of(result).headline}. Under {result.get('allocator', 'no allocator')}{modelled}{where}"


def _unit_for(size: float) -> tuple[int, str]:
    return (GIB, "GiB") if size >= GIB else (MIB, "MiB")


def _stack(axes: Axes, blocks: Blocks, events: np.ndarray, layers: list[Layer], unit: int) -> None:
    edges, low = np.linspace(0, len(blocks.trace), len(events) + 1), np.zeros(len(events))
    for chosen, colour, name in layers:
        if (high := low + blocks.bytes_at(chosen, events) / unit).sum() > low.sum():
            held = format_bytes(blocks.sizes[chosen & blocks.are_live(blocks.focus)].sum())
            axes.stairs(high, edges, baseline=low, fill=True, color=colour, linewidth=0, label=f"{held}  {name}")
        low = high
    axes.set_xlim(0, len(blocks.trace))


def _draw_kinds(axes: Axes, blocks: Blocks, events: np.ndarray) -> None:
    trace, top = blocks.trace, blocks.top_bytes()
    unit, unit_name = _unit_for(top)
    if (reserved := trace.reserved_bytes()).any():
        edges = np.linspace(0, len(trace), len(events) + 1)
        label = f"{format_bytes(reserved[blocks.focus] - blocks.live[blocks.focus])}  reserved but free"
        axes.stairs(reserved[events] / unit, edges, fill=True, color=FREE, linewidth=0, label=label)
    layers = [(blocks.kind == index, kind_colour(kind), kind_name(kind)) for index, kind in enumerate(blocks.kinds)]
    _stack(axes, blocks, events, layers, unit)
    if trace.cap_bytes and trace.cap_bytes <= top:
        label = f"{format_bytes(trace.cap_bytes)}  cap"
        axes.axhline(trace.cap_bytes / unit, color="black", linestyle="--", linewidth=1, label=label)
    height = blocks.live[blocks.focus] + blocks.requested_bytes
    if blocks.failure is None:
        moment, marker, colour, label = "peak", "v", "black", f"{format_bytes(height)}  live in all"
    else:
        moment, marker, colour, label = "failure", "X", FAILED, f"{format_bytes(blocks.requested_bytes)}  requested"
    axes.plot(blocks.focus + 0.5, height / unit, marker, color=colour, markersize=9, clip_on=False, label=label)
    axes.set(ylim=(0, 1.06 * top / unit), ylabel=unit_name)
    axes.legend(title=f"All memory, at the {moment}", title_fontsize=9, reverse=True, **_BESIDE)


def _draw_lines(axes: Axes, blocks: Blocks, events: np.ndarray) -> None:
    """If every line's blocks stay, as in a job that ran out while it loaded, those are drawn."""
    hidden = blocks.steady_lines()
    if hidden[blocks.line[blocks.are_live(blocks.focus)]].all():
        hidden[:] = False
    named = [each.line for each in blocks.holdings(blocks.focus) if not hidden[each.line]][:_MOST_LINES]
    layers = [(blocks.line == line, LINE_COLOURS[rank], _short(blocks.lines[line])) for rank, line in enumerate(named)]
    layers.append((~hidden[blocks.line] & ~np.isin(blocks.line, named), OTHER_LINES, "other lines"))
    unit, unit_name = _unit_for(blocks.bytes_at(~hidden[blocks.line], events).max())
    _stack(axes, blocks, events, layers, unit)
    axes.set(ylim=(0, None), ylabel=unit_name, xlabel="allocator events")
    title = "By source line" + (", without what stays throughout" if hidden.any() else "")
    axes.legend(title=title, title_fontsize=9, **_BESIDE)


def _short(text: str, longest: int = _LONGEST_LINE) -> str:
    """A user's text, on one line. Matplotlib would read what is between dollar signs as maths."""
    return shortened(" ".join(printable(text).split()), longest).replace("$", r"\$")


def _mark_phases(trace: Trace, above: Axes, below: Axes) -> None:
    """The longest first, and then each whose name there is room for."""
    ends = [*(start for start, _ in trace.phases[1:]), len(trace)]
    named: list[tuple[int, float]] = []
    for (start, name), end in sorted(zip(trace.phases, ends, strict=False), key=lambda each: each[0][0] - each[1]):
        name = _short(name, 24)
        stop = start + (len(name) + 1) * len(trace) / _CHARACTERS_ACROSS
        if 0 <= start < stop <= len(trace) and all(stop <= low or high <= start for low, high in named):
            named.append((start, stop))
            above.text(start, 1.03, name, transform=above.get_xaxis_transform(), fontsize=8)
            for axes, edge in itertools.product((above, below), (start, end)):
                axes.axvline(edge, color="black", linewidth=0.6, linestyle=":")
