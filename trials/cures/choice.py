"""Which levers to try next, by what holds the peak of the runs so far.

A lever can save at most the memory of the kind that it acts on. That bounds the peak under any set of levers from
below, so sets that cannot fit are never run.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ...probe.levers import ALL_LEVERS, LEVERS
from ...probe.levers.micro_batch import halved
from ...traces.events import ACTIVATIONS, EVALUATION_PHASE
from ...traces.format import Kind, Trace
from ...traces.kinds import bytes_by_kind, kinds_of_blocks, peak_event
from .causes import logits_bytes, vae_bytes

Levers = frozenset[str]  # one that halves the batch again comes with those that halve it less often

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
    logits_bytes: int = 0  # of the activations, in training
    later_gradient_bytes: int = 0  # that the step makes after this moment
    weight_bytes: int = 0  # in a job that does not train
    vae_bytes: int = 0  # likewise: what its VAE's layers make

    def least_bytes(self, levers: Levers, batch_share: float = 1) -> float:
        def left_of(kind: str) -> float:
            return 1 - max((ALL_LEVERS[name].saves.get(kind, 0) for name in levers), default=0)

        saved_bytes = self.temporary_bytes * (1 - left_of("optimizer_temporaries"))
        saved_bytes += self.state_bytes * (1 - left_of("optimizer_state"))
        saved_bytes += self.weight_bytes * (1 - left_of("weights")) + self.vae_bytes * (1 - left_of("vae_activations"))
        if self.in_evaluation:
            return self.live_bytes - saved_bytes - self.activation_bytes * (1 - left_of("evaluation_activations"))
        saved_bytes += (self.activation_bytes - self.logits_bytes) * (1 - left_of("activations") * batch_share)
        return self.live_bytes - saved_bytes - self.logits_bytes * (1 - left_of("logits") * batch_share)


def _optimizer_steps(trace: Trace) -> list[tuple[int, int]]:
    ends = [start for start, _ in trace.phases[1:]] + [len(trace)]
    phases = zip(trace.phases, ends, strict=False)
    return [(start, end) for (start, name), end in phases if name.startswith(_OPTIMIZER_PHASE)]


def _gradient_bytes(trace: Trace) -> int:
    """Of a whole step."""
    steps = _optimizer_steps(trace)
    return bytes_by_kind(trace, steps[0][1])["gradients"] if steps else 0


def _updates(trace: Trace) -> Iterator[tuple[int, int]]:
    """The events of each optimizer step, less any closure: Lightning runs the forward and backward passes in one."""
    is_activation = (trace.events["kind"] == Kind.ALLOC) & (kinds_of_blocks(trace) == ACTIVATIONS)
    for start, end in _optimizer_steps(trace):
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
        logits = 0 if in_evaluation else min(logits_bytes(trace), activation_bytes)
        later = 0 if in_evaluation else max(_gradient_bytes(trace) - kinds["gradients"], 0)
        live_bytes = int(live[peak - 1])
        moments.append(Moment(live_bytes, activation_bytes, kinds["optimizer"], 0, in_evaluation, logits, later))
    return moments


def moments_of_inference(trace: Trace) -> list[Moment]:
    weight_bytes = bytes_by_kind(trace, peak_event(trace))["parameters"]
    return [Moment(trace.least_peak_bytes, weight_bytes=weight_bytes, vae_bytes=vae_bytes(trace))]


def halvings_of(levers: Iterable[str]) -> int:
    return max((ALL_LEVERS[name].halvings for name in levers), default=0)


def as_set(names: Iterable[str]) -> Levers:
    most = halvings_of(names := frozenset(names))
    return names | {name for name, lever in ALL_LEVERS.items() if 0 < lever.halvings < most}


def as_names(levers: Levers) -> list[str]:
    """As the key takes them."""
    return [name for name, lever in ALL_LEVERS.items() if name in levers and lever.halvings in (0, halvings_of(levers))]


def intrusion(levers: Levers) -> tuple[int, int, list[int]]:
    """The less, the better: exact levers first, then fewer."""
    inexact = [name for name in levers if ALL_LEVERS[name].changes_results]
    return len(inexact), len(levers & LEVERS.keys()), sorted(map(list(ALL_LEVERS).index, levers))


@dataclass
class Choice:
    cap_bytes: int
    too_large: dict[Levers, Sequence[Moment]]  # the runs that did not fit, the job's own first
    fitting: list[Levers] = field(default_factory=list)
    ruled_out: set[str] = field(default_factory=set)  # levers that changed nothing, or broke the job
    batch: int = 1  # of the job's own run, if micro_batch can divide it

    def least_bytes(self, levers: Levers) -> float:
        return max(
            self._least_at(moment, ran, levers)
            for ran, moments in self.too_large.items()
            for moment in moments
            if ran <= levers
        )

    def _least_at(self, moment: Moment, ran: Levers, levers: Levers) -> float:
        """Where a batch is divided, its second part runs beside all the gradients of the first."""
        batch_share = self._batch_with(levers) / self._batch_with(ran)
        return moment.least_bytes(levers - ran, batch_share) + (moment.later_gradient_bytes if batch_share < 1 else 0)

    def _batch_with(self, levers: Levers) -> int:
        return halved(self.batch, halvings_of(levers) - halvings_of(next(iter(self.too_large))))

    def next_levers(self, *, is_last: bool) -> Levers | None:
        """Until something fits, each run adds to the one before, and the last has all that may help."""
        sets = self._untried()
        if not self.fitting:
            latest = list(self.too_large)[-1] - self.ruled_out
            sets = [levers for levers in sets if latest <= levers]
        possible = [levers for levers in sets if self.least_bytes(levers) <= self.cap_bytes]
        if self.fitting or (possible and not is_last):
            return min(possible, key=intrusion, default=None)
        return max(possible or sets, key=lambda levers: (len(levers), -self.least_bytes(levers)), default=None)

    def _untried(self) -> list[Levers]:
        own, usable = next(iter(self.too_large)), self.usable()
        halving = [as_set([name]) for name in usable if ALL_LEVERS[name].halvings]
        others = [name for name in usable if not ALL_LEVERS[name].halvings]
        sets = [frozenset(names) for count in range(len(others) + 1) for names in itertools.combinations(others, count)]
        sets += [levers | halvings for levers in sets for halvings in halving]
        return [
            levers
            for levers in (each | own for each in sets)
            if not any(levers <= ran for ran in self.too_large)
            and not any(ran <= levers for ran in self.fitting)
            and not any(other in levers - own for name in levers - own for other in ALL_LEVERS[name].replaces)
        ]

    def usable(self) -> list[str]:
        return [name for name in ALL_LEVERS if not as_set([name]) & self.ruled_out and self._acts_on_a_peak(name)]

    def _acts_on_a_peak(self, name: str) -> bool:
        """One that is too high, or so near the cap that the allocator may not manage."""
        levers = as_set([name])
        batch_share = self._batch_with(levers) / self._batch_with(levers - {name})
        return any(
            moment.live_bytes - moment.least_bytes(frozenset([name]), batch_share)
            > _SHARE_THAT_MATTERS * moment.live_bytes
            for moments in self.too_large.values()
            for moment in moments
            if moment.live_bytes > min(self.cap_bytes, 0.9 * max(each.live_bytes for each in moments))
        )
