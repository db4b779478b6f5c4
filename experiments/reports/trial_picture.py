"""One trial's memory over time, by kind, above a map of which addresses are in use."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ...devices.units import GIB, MIB, format_bytes
from ...devices.whole_file import whole_file
from ...traces.address_map import AddressMap, address_map, floor_of, live_at
from ...traces.format import Kind, Trace
from ...traces.kinds import KINDS, kinds_of_blocks
from ...trials.conclusion import Conclusion
from ...trials.records.files import PICTURE, TRACE, read_progress, read_result
from ...trials.records.result import Result
from .terminal import device_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

LIVE, RESERVED, OOM = "#1f5fa8", "#fbe9bd", "#c0392b"
_FLOOR, _OTHER = "#dcdcdc", "#777777"
_COLOURS = {
    "parameters": "#7b5aa6",
    "gradients": "#e07b1a",
    "optimizer": "#3f9b55",
    "kv": "#27b0b8",
    "activations": LIVE,
}
_LEAST_FOLDED = 0.3  # of the peak; a lower floor hides nothing
_HIGHEST = 2.0  # how far the axis may go for reserved memory and the cap, in heights of the peak over the floor
_CLOSE_UP = 120  # events
_FEW_PHASES, _MOST_PHASES = 12, 60  # of a few, a name must fit over its own phase; of more, only some are named
_CHARACTERS_ACROSS = 90  # of the phases' names
_PNG_END = b"IEND\xaeB`\x82"
_DESIGN = "alloclab picture 2"  # a stored picture of another design is drawn again


def colour_of(kind: str) -> str:
    return _COLOURS.get(kind, _OTHER)


def draw_trial(folder: Path) -> Path | None:
    """Draws it unless it is there already. None if the trial left nothing to draw.

    Raises TraceError if the trace is damaged.
    """
    stored = path.read_bytes() if (path := folder / PICTURE).exists() else b""
    if stored.endswith(_PNG_END) and _DESIGN.encode() in stored:
        return path
    if not (result := read_result(folder)) or not (folder / TRACE).exists():
        return None
    if not (trace := Trace.load(folder / TRACE)).peak_live_bytes:
        return None
    from matplotlib.figure import Figure

    figure = Figure((11, 5.2), 90)
    figure.subplots_adjust(0.075, 0.09, 0.79, 0.88, hspace=0.08, wspace=0.04)
    figure.suptitle(_title(result), x=0.07, ha="left", fontsize=10, parse_math=False)
    _Picture(trace, _reserved(folder, trace)).draw(figure)
    with whole_file(path) as partial:
        figure.savefig(partial, format="png", metadata={"Software": _DESIGN})
    return path


def _title(result: Result) -> str:
    modelled = " (model)" if result.get("allocator_source") == "model" else ""
    where = f" on {device_of(result)}" if "device" in result else ""
    so_far = "" if Conclusion.of(result).is_decided else f": so far ({result['status']})"
    return f"{result.get('allocator', 'trace')}{modelled}{where}{so_far}"


def _reserved(folder: Path, trace: Trace) -> np.ndarray:
    """The bytes after each event. A pool records no segments; its size was sampled as the trial went."""
    recorded = trace.reserved_bytes()
    sampled = [sample["reserved_bytes"] for sample in read_progress(folder)[0] if "reserved_bytes" in sample]
    if recorded.any() or not sampled:
        return recorded
    return np.interp(np.arange(len(trace)), np.linspace(0, len(trace), len(sampled)), sampled)


class _Picture:
    def __init__(self, trace: Trace, reserved: np.ndarray) -> None:
        self._live, self._reserved = trace.live_bytes(), reserved
        self._trace, self._kinds, self._floor = trace, kinds_of_blocks(trace), floor_of(trace)
        if not _LEAST_FOLDED * trace.peak_live_bytes <= self._bytes_of(self._floor) < trace.peak_live_bytes:
            self._floor = self._floor[:0]
        self._floor_bytes = self._bytes_of(self._floor)
        self._unit, self._unit_name = (GIB, "GiB") if trace.peak_live_bytes >= GIB else (MIB, "MiB")

    def draw(self, figure: Figure) -> None:
        """The whole trace, and beside a long one a close-up, in which each block can be seen."""
        trace, windows = self._trace, [(0, len(self._trace))]
        centre, name = (trace.final_oom, "failure") if trace.final_oom else (int(self._live.argmax()), "peak")
        if len(trace) > 3 * _CLOSE_UP:
            last = min(max(centre + _CLOSE_UP // 2, _CLOSE_UP), (trace.final_oom or len(trace) - 1) + 1)
            windows.append((max(last - _CLOSE_UP, 0), last))
        ratios = (2, 1)[: len(windows)]
        above, below = figure.subplots(2, len(windows), sharex="col", sharey="row", width_ratios=ratios, squeeze=False)
        for window, memory, addresses in zip(windows, above, below, strict=True):
            pixels = address_map(trace, kinds=self._kinds, folded=self._floor, window=window)
            self._draw_memory(memory, pixels.moments, window)
            self._draw_addresses(addresses, pixels, window)
        for first, last in windows[1:]:
            above[1].set_title(f"close-up of the {name}", fontsize=8, pad=4)
            below[1].set(xticks=[], xlabel=f"events {first:,} to {last:,}")
        _mark_phases(trace, above[0], below[0])
        without = " without\nthe floor" if self._floor_bytes else ""
        above[0].set(ylabel=self._unit_name)
        below[0].set(ylabel=f"addresses{without}, {self._unit_name}", xlabel="allocator events")
        legend = above[0].get_legend_handles_labels()
        above[-1].legend(*legend, loc="upper left", bbox_to_anchor=(1.01, 1), fontsize=8, frameon=False, reverse=True)

    def _bytes_of(self, blocks: np.ndarray) -> int:
        return int(self._trace.events["bytes"][blocks].sum())

    def _by_kind(self, blocks: np.ndarray) -> dict[str, np.ndarray]:
        return {KINDS[kind]: blocks[self._kinds[blocks] == kind] for kind in np.unique(self._kinds[blocks])}

    def _draw_memory(self, axes: Axes, moments: np.ndarray, window: tuple[int, int]) -> None:
        trace, most_reserved = self._trace, int(self._reserved.max())
        times = np.linspace(*window, len(moments) + 1)  # the edges of the address map's columns

        def fill(low: np.ndarray, high: np.ndarray, colour: str, label: str) -> None:
            low, high = (np.append(each, each[-1]) / self._unit for each in (low, high))
            axes.fill_between(times, low, high, step="post", color=colour, label=label, linewidth=0)

        stacked = np.zeros(len(moments))
        if most_reserved:
            fill(stacked, self._reserved[moments], RESERVED, f"reserved, up to {format_bytes(most_reserved)}")
        layers = [(self._floor, _FLOOR, self._floor_label())] if self._floor_bytes else []
        rest = np.setdiff1d(trace.where(Kind.ALLOC), self._floor, assume_unique=True)
        layers += [(blocks, colour_of(kind), kind) for kind, blocks in self._by_kind(rest).items()]
        for blocks, colour, label in layers:
            if (live := live_at(trace, blocks, moments)).any():
                fill(stacked, stacked + live, colour, label)
                stacked = stacked + live
        self._mark_limits(axes, window, most_reserved)

    def _floor_label(self) -> str:
        sizes = {kind: self._bytes_of(blocks) for kind, blocks in self._by_kind(self._floor).items()}
        parts = [f"  {kind} {format_bytes(size)}" for kind, size in sizes.items()]
        return "\n".join([f"folded floor, {format_bytes(self._floor_bytes)}:", *parts])

    def _mark_limits(self, axes: Axes, window: tuple[int, int], reserved_bytes: int) -> None:
        """Marks the peak, the cap and the failed request, and fits the axis to what is near the peak."""
        trace, unit, floor = self._trace, self._unit, self._floor_bytes
        live, top = self._live, trace.peak_live_bytes
        marks = [(int(live.argmax()), top, "v", "black", f"peak, {format_bytes(top)}")]
        for index in trace.where(Kind.OOM)[-1:]:
            request = int(trace.events["bytes"][index])
            marks.append((index, int(live[index]) + request, "X", OOM, f"failed request, {format_bytes(request)}"))
        for index, height, shape, colour, label in marks:
            top = max(top, height)
            if window[0] <= index < window[1]:
                style = {"color": colour, "markeredgecolor": "white", "markersize": 9, "clip_on": False}
                axes.plot(index + 0.5, height / unit, shape, label=label, **style)
        highest = floor + _HIGHEST * (top - floor)
        if trace.cap_bytes and trace.cap_bytes <= highest:
            label = f"cap, {format_bytes(trace.cap_bytes)}"
            axes.axhline(trace.cap_bytes / unit, color="black", linestyle="--", linewidth=1, label=label)
            top = max(top, trace.cap_bytes)
        top = max(top, min(reserved_bytes, highest))
        margin = 0.06 * (top - floor)
        axes.set(xlim=window, ylim=(max(floor - margin, 0) / unit, (top + margin) / unit))
        axes.ticklabel_format(useOffset=False, style="plain")

    def _draw_addresses(self, axes: Axes, pixels: AddressMap, window: tuple[int, int]) -> None:
        from matplotlib.colors import to_rgb

        layers = [(share, colour_of(KINDS[kind])) for kind, share in pixels.live_by_kind.items()]
        layers.append((np.maximum(pixels.reserved - pixels.live, 0), RESERVED))
        ink = np.sum([share[..., None] * (1 - np.array(to_rgb(colour))) for share, colour in layers], axis=0)
        extent = *window, 0, pixels.span_bytes / self._unit
        axes.imshow((1 - ink).clip(0, 1), origin="lower", aspect="auto", extent=extent, interpolation="nearest")
        axes.locator_params("x", nbins=6, integer=True)


def _mark_phases(trace: Trace, above: Axes, below: Axes) -> None:
    """A line where each begins, and its name where there is room. Of very many, evenly spaced ones are marked."""
    phases = trace.phases[:: len(trace.phases) // _MOST_PHASES + 1]
    is_few, free_from = len(phases) <= _FEW_PHASES, 0.0
    for (start, name), end in zip(phases, [*(start for start, _ in phases[1:]), len(trace)], strict=False):
        if not 0 <= start < end <= len(trace):
            continue
        for axes in (above, below):
            axes.axvline(start, color="black", linewidth=0.6, linestyle=":")
        name = " ".join(name.split())[:24]
        width = (len(name) + 1) * len(trace) / _CHARACTERS_ACROSS
        if start >= free_from and start + width <= (end if is_few else len(trace)):
            above.text(start, 1.03, name, transform=above.get_xaxis_transform(), fontsize=8, parse_math=False)
            free_from = start + width
