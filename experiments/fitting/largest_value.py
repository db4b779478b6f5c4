"""The largest `value` with which a user's command fits, under each allocator.

The job runs two or three times without a cap. Those traces are extrapolated and replayed through each allocator, which
predicts its answer. Trials at that value and one above confirm it, and where they disagree they take the search on.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ...devices.units import format_bytes
from ...traces.format import Trace
from ...trials.errors import BadInput
from ...trials.records.result import Result
from ...trials.stages.context import Context, complete
from ...trials.stages.replay import replay
from ..config.composed import Composed
from ..config.resolve import resolve
from ..reports.terminal import row, say
from .extrapolate import Extrapolation
from .rounds import Rounds, headroom_of, show, verb_of

MOST_VALUE = 1 << 24
_FIRST_VALUES = (4, 16)  # a batch of 1 often takes other kernels
_TRUSTED_REACH = 2  # a prediction that is further than this factor from every run gets a run of its own
_MOST_UNCAPPED_RUNS = 4
_TRIED_ONE_BY_ONE = 8  # fitting is not monotone just under the limit, so the values there are each replayed


@dataclass
class Bracket:
    """What trials have shown under one allocator."""

    composed: Composed
    guess: int
    results: dict[int, Result] = field(default_factory=dict)

    @property
    def allocator(self) -> str:
        return self.composed.choices["allocator"]

    @property
    def largest(self) -> int:
        """0 if no value is known to fit."""
        return max((value for value, result in self.results.items() if fits(result)), default=0)

    def to_try(self) -> list[int]:
        """Nothing once the answer is certain."""
        if not self.results:
            return [value for value in (self.guess, self.guess + 1) if value]
        low = self.largest
        high = min((value for value in self.results if value > low), default=None)
        stride = 1 << max(len(self.results) - 2, 0)  # the prediction is near, so the first steps from it are short
        if high is None:
            return [min(low + stride, MOST_VALUE)] if low < MOST_VALUE else []
        if high - low == 1:
            return []
        return [max(high - stride, (low + high) // 2) if low == 0 else (low + high) // 2]


def fits(result: Result) -> bool:
    """A job that caught an OOM has not run at the value that it was given."""
    return result["status"] == "ok" and "caught_oom" not in result.get("doubt_codes", ())


def _last_true(holds: Callable[[int], bool], most: int) -> int:
    """The largest value from 1 to `most` for which it holds, given that it holds up to a point. 0 if for none."""
    return bisect.bisect_left(range(1, most + 1), True, key=lambda value: not holds(value))


def _cap_bytes(composed: Composed) -> int:
    spec = resolve(composed.changed({"value": 1}))
    if spec.cap_bytes is None:
        raise BadInput("fit needs a real or virtual GPU: the CPU has no budget to fit")
    return spec.cap_bytes


class _Predictor:
    def __init__(self, composed: Composed, rounds: Rounds) -> None:
        self._composed, self._rounds = composed, rounds
        self._traces: dict[int, Trace] = {}
        start = composed.config["value"]
        if start is not None and (type(start) is not int or not 1 <= start <= MOST_VALUE // 2):
            raise BadInput(f"value={start} is where fit starts, so it must be a whole number above 0")
        for value in (start, 2 * start) if start else _FIRST_VALUES:
            self._run(value)
        cap_bytes = _cap_bytes(composed)
        while len(self._traces) < _MOST_UNCAPPED_RUNS:
            limit = self._by_live_bytes(cap_bytes)
            if limit == MOST_VALUE:
                raise BadInput("the job's memory does not grow with {}, so there is no largest value")
            if not limit or any(value / _TRUSTED_REACH <= limit <= value * _TRUSTED_REACH for value in self._traces):
                break
            self._run(limit)

    def _run(self, value: int) -> None:
        result, trace = self._rounds.run_uncapped(self._composed.changed({"value": value}), f"value={value}")
        self._traces[value] = Trace.load(trace)
        say(f"value={value} without a cap: live {format_bytes(result['peak_live_bytes'])} (virtual GPU)")
        before = list(self._traces)[:-1]
        if before:
            nearest = min(before, key=lambda each: abs(each - value))
            self._line = Extrapolation(self._traces[value], value, self._traces[nearest], nearest)

    def _by_live_bytes(self, cap_bytes: int) -> int:
        """No allocator fits more than this."""
        return _last_true(lambda value: self._line.at(value).peak_live_bytes <= cap_bytes, MOST_VALUE)

    def largest(self, composed: Composed) -> int:
        spec, cap_bytes = resolve(composed.changed({"value": 1})), _cap_bytes(composed)
        folder = self._rounds.folder / f"replays-{spec.allocator.name}"
        folder.mkdir(exist_ok=True)

        def replays(value: int) -> bool:
            self._line.at(value).save(trace := folder / "extrapolated.zip")
            context = Context(spec, folder, one_of_many=True)
            return complete(replay(context, trace, spec.allocator, folder, cap_bytes))["status"] != "oom"

        limit = self._by_live_bytes(cap_bytes)
        lowest = max(limit - _TRIED_ONE_BY_ONE, 0)
        return next(filter(replays, range(limit, lowest, -1)), 0) or _last_true(replays, lowest)


def find_largest(configs: Sequence[Composed], rounds: Rounds) -> list[Bracket]:
    predictor = _Predictor(configs[0], rounds)
    brackets = [Bracket(composed, predictor.largest(composed)) for composed in configs]
    say("Replays predict " + ", ".join(f"{each.guess} under {each.allocator}" for each in brackets))
    while wanted := [(bracket, value) for bracket in brackets for value in bracket.to_try()]:
        trials = [bracket.composed.changed({"value": value}) for bracket, value in wanted]
        results = rounds.run(trials, report=False, rerun_uncapped=False, min_budget=False)
        for (bracket, value), result in zip(wanted, results, strict=True):
            bracket.results[value] = result
    return brackets


def print_largest(bracket: Bracket) -> None:
    if not (value := bracket.largest):
        oom = bracket.results[1].get("oom", {})
        say((f"Under {bracket.allocator} no value fits", "bold red"), f": 1 ran out of memory ({oom.get('verdict')})")
        return
    result = bracket.results[value]
    say((f"Under {bracket.allocator} the largest value that {verb_of(result)} is {value}", "bold"))
    row("headroom", headroom_of(result))
    show(bracket.composed.changed({"value": value}), result.get("doubts", []))
