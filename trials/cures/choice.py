"""Which levers to try next, by what holds the peak of the runs so far.

A lever can save at most the memory of the kind that it acts on. That bounds the peak under any set of levers from
below, so sets that cannot fit are never run.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ...probe.levers import LEVERS
from ...traces.events import ACTIVATIONS, EVALUATION_PHASE
from ...traces.format import Kind, Trace
from ...traces.kinds import bytes_by_kind, kinds_of_blocks

Levers = frozenset[str]

_OPTIMIZER_PHASE = "optimizer step"
_SHARE_THAT_MATTERS = 0.02  # of a peak


@dataclass(frozen=True)
class Moment:
    """The highest of a trace, or the highest of its optimizer steps."""

    live_bytes: int
    activation_bytes: int = 0
    state_bytes: int = 0  # the optimizer's
    temporary_bytes: int = 0  # that the optimizer's step takes and frees
    in_evaluation: bool = False  # where nothing is saved for a backward pass

    def least_bytes(self, levers: Levers) -> float:
        held_bytes = {
            "evaluation_activations" if self.in_evaluation else "activations": self.activation_bytes,
            "optimizer_temporaries": self.temporary_bytes,
            "optimizer_state": self.state_bytes,
        }
        return self.live_bytes - sum(
            size_bytes * max((LEVERS[name].saves.get(kind, 0) for name in levers), default=0)
            for kind, size_bytes in held_bytes.items()
        )


def _updates(trace: Trace) -> Iterator[tuple[int, int]]:
    """The events of each optimizer step, less any closure: Lightning runs the forward and backward passes in one."""
    is_activation = (trace.events["kind"] == Kind.ALLOC) & (kinds_of_blocks(trace) == ACTIVATIONS)
    ends = [start for start, _ in trace.phases[1:]] + [len(trace)]
    for (start, name), end in zip(trace.phases, ends, strict=False):
        if name.startswith(_OPTIMIZER_PHASE):
            after_closure = start + int(np.flatnonzero(is_activation[start:end]).max(initial=-1)) + 1
            if after_closure < end:
                yield after_closure, end


def moments_of(trace: Trace, beyond_levers_bytes: int = 0) -> list[Moment]:
    """`beyond_levers_bytes` of the activations at the peak belong to no training step."""
    live = trace.live_bytes().copy()
    for event, least_bytes in trace.workspaces.items():
        live[event] -= int(trace.events["bytes"][event]) - least_bytes
    peak = int(live.argmax()) + 1
    steps = [(start + int(live[start:end].argmax()) + 1, end) for start, end in _updates(trace)]
    moments = []
    highest, end = max(steps, key=lambda step: live[step[0] - 1], default=(0, 0))
    if steps:
        kinds = bytes_by_kind(trace, highest)
        temporary_bytes = int(live[highest - 1] - np.min(live[highest - 1 : end]))
        moments.append(Moment(int(live[highest - 1]), 0, kinds["optimizer"], temporary_bytes))
    if peak != highest:
        kinds = bytes_by_kind(trace, peak)
        activation_bytes = max(kinds["activations"] + kinds["kv"] - beyond_levers_bytes, 0)
        in_evaluation = trace.phase_at(peak - 1) == EVALUATION_PHASE
        moments.append(Moment(int(live[peak - 1]), activation_bytes, kinds["optimizer"], in_evaluation=in_evaluation))
    return moments


def intrusion(levers: Levers) -> tuple[int, int, list[int]]:
    """The less, the better: exact levers first, then fewer."""
    inexact = [name for name in levers if LEVERS[name].changes_results]
    return len(inexact), len(levers), sorted(map(list(LEVERS).index, levers))


@dataclass
class Choice:
    cap_bytes: int
    too_large: dict[Levers, Sequence[Moment]]  # the runs that did not fit, the job's own first
    fitting: list[Levers] = field(default_factory=list)
    ruled_out: set[str] = field(default_factory=set)  # levers that changed nothing, or broke the job

    def least_bytes(self, levers: Levers) -> float:
        return max(
            moment.least_bytes(levers - ran)
            for ran, moments in self.too_large.items()
            for moment in moments
            if ran <= levers
        )

    def next_levers(self, *, is_last: bool) -> Levers | None:
        """Until something fits, each run adds to the one before, and the last has all that may help."""
        sets = self._untried()
        if not self.fitting:
            latest = list(self.too_large)[-1] - self.ruled_out
            sets = [levers for levers in sets if latest <= levers]
        possible = [levers for levers in sets if self.least_bytes(levers) <= self.cap_bytes]
        if self.fitting or (possible and not is_last):
            return min(possible, key=intrusion, default=None)
        return max(sets, key=lambda levers: (len(levers), -self.least_bytes(levers)), default=None)

    def _untried(self) -> list[Levers]:
        usable = [name for name in LEVERS if name not in self.ruled_out and self._acts_on_a_peak(name)]
        sets = [frozenset(names) for count in range(len(usable)) for names in itertools.combinations(usable, count + 1)]
        own = next(iter(self.too_large))
        return [
            levers
            for levers in (each | own for each in sets)
            if not any(levers <= ran for ran in self.too_large)
            and not any(ran <= levers for ran in self.fitting)
            and not any(other in levers - own for name in levers - own for other in LEVERS[name].replaces)
        ]

    def _acts_on_a_peak(self, name: str) -> bool:
        """One that is too high, or so near the cap that the allocator may not manage."""
        return any(
            moment.live_bytes - moment.least_bytes(frozenset([name])) > _SHARE_THAT_MATTERS * moment.live_bytes
            for moments in self.too_large.values()
            for moment in moments
            if moment.live_bytes > min(self.cap_bytes, 0.9 * max(each.live_bytes for each in moments))
        )
