"""A trial's blocks, each with its lifetime, its kind as the result names it, and its source line."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...traces.diagnose import source_line
from ...traces.format import Kind, Trace
from ...traces.kinds import kinds_of_blocks, reported_kinds
from ...trials.records.files import TRACE
from ...trials.records.result import Result
from ...trials.workloads import GENERATING
from .colours import KIND_COLOURS

_WEIGHTS = ("weights", "parameters")
_STEADY_LIFETIME = 0.8  # of the trace's events
_HIGHEST = 2  # how far an axis may go for reserved memory and the cap, in peaks


class Holding(NamedTuple):
    """What one source line holds at a moment."""

    line: int  # an index into `Blocks.lines`
    bytes: int
    blocks: int


class Blocks:
    """Every array has an entry for each block, in the order in which they were made."""

    def __init__(self, trace: Trace, result: Result) -> None:
        self.trace, self.live = trace, trace.live_bytes()
        self.made = trace.where(Kind.ALLOC)
        self.freed = trace.ends[self.made].astype(np.int64)  # the trace's length, for a block that never is
        self.sizes = trace.events["bytes"][self.made].astype(np.int64)

        names = reported_kinds(trace, generates=result.get("workload") in GENERATING)
        self.kinds = [kind for kind in KIND_COLOURS if kind in names]
        self.kind = np.array([self.kinds.index(name) for name in names])[kinds_of_blocks(trace)[self.made]]

        sites, site = np.unique(trace.events["site"][self.made], return_inverse=True)
        numbers: dict[str, int] = {}
        self.line = np.array([numbers.setdefault(source_line(trace.sites[each]), len(numbers)) for each in sites])[site]
        self.lines = list(numbers)

        self.peak = int(self.live.argmax())
        # A job that caught its OOM has none here, unless nothing more was allocated.
        self.failure = trace.final_oom
        if self.failure is None and "requested_bytes" in result.get("oom", {}) and len(trace.where(Kind.OOM)):
            self.failure = int(trace.where(Kind.OOM)[-1])

    @classmethod
    def of_trial(cls, folder: Path, result: Result) -> Blocks | None:
        """None if the trial recorded no allocation. Raises TraceError if its trace is damaged."""
        if not (folder / TRACE).exists() or not (trace := Trace.load(folder / TRACE)).peak_live_bytes:
            return None
        return cls(trace, result)

    @property
    def focus(self) -> int:
        """The event that matters most."""
        return self.peak if self.failure is None else self.failure

    @property
    def requested_bytes(self) -> int:
        return 0 if self.failure is None else int(self.trace.events["bytes"][self.failure])

    def top_bytes(self) -> int:
        """Where an axis of memory ends. A cap far above the peak would squeeze the blocks into a corner."""
        top = max(int(self.live[self.peak]), int(self.live[self.focus]) + self.requested_bytes)
        above = (self.trace.cap_bytes or 0, int(self.trace.reserved_bytes().max()))
        return max([top, *(size for size in above if size <= _HIGHEST * top)])

    def are_live(self, event: int) -> np.ndarray:
        """Just after it."""
        return (self.made <= event) & (event < self.freed)

    def steady_lines(self) -> np.ndarray:
        """For each line, whether most of what it holds at the focus is weights, or is there nearly throughout."""
        is_weight = np.isin(self.kind, [self.kinds.index(kind) for kind in self.kinds if kind in _WEIGHTS])
        stays = is_weight | (self.freed - self.made >= _STEADY_LIFETIME * len(self.trace))
        votes = self.sizes * self.are_live(self.focus) * np.where(stays, 1.0, -1.0)
        return np.bincount(self.line, votes, len(self.lines)) > 0

    def holdings(self, event: int) -> list[Holding]:
        """Largest first."""
        live = self.are_live(event)
        sizes, counts = np.bincount(self.line[live], self.sizes[live]), np.bincount(self.line[live])
        found = [Holding(line, int(sizes[line]), int(counts[line])) for line in np.flatnonzero(counts).tolist()]
        return sorted(found, key=lambda each: -each.bytes)

    def fullest_events(self, count: int) -> np.ndarray:
        """The event with the most live in each of up to `count` equal stretches of the trace."""
        cuts = np.unique(np.arange(count + 1) * len(self.trace) // count)
        return np.array([start + self.live[start:stop].argmax() for start, stop in itertools.pairwise(cuts)])

    def bytes_at(self, chosen: np.ndarray, events: np.ndarray) -> np.ndarray:
        """What the chosen blocks hold just after each of these rising events."""
        sizes, count = self.sizes[chosen], len(events) + 1
        made, freed = (np.bincount(np.searchsorted(events, at[chosen]), sizes, count) for at in (self.made, self.freed))
        return np.cumsum(made - freed)[:-1].astype(np.int64)
