"""The largest `value` with which a user's command fits, under each allocator.

The job runs two or three times without a cap. Those traces are extrapolated and replayed through each allocator, which
predicts its answer. Trials at that value and one above confirm it, and where they disagree they take the search on.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace

from ...traces.format import Trace
from ...trials.errors import BadInput
from ...trials.stages.context import Context, complete
from ...trials.stages.replay import replay
from ..config.composed import Composed
from ..config.resolve import resolve
from ..reports.terminal import say
from .extrapolate import Extrapolation
from .rounds import Rounds
from .search import MOST_VALUE, Search, UncappedRuns, cap_bytes_of, settle

_TRUSTED_REACH = 2  # a prediction that is further than this factor from every run gets a run of its own
_MOST_FURTHER_RUNS = 2  # for each card
_TRIED_ONE_BY_ONE = 8  # fitting is not monotone just under the limit, so the values there are each replayed


class Bracket(Search):
    def to_try(self) -> list[int]:
        if not self.results:
            return [value for value in (self.guess, self.guess + 1) if value]
        low = self.answer or 0
        high = min((value for value in self.results if value > low), default=None)
        stride = 1 << max(len(self.results) - 2, 0)  # the prediction is near, so the first steps from it are short
        if high is None:
            return [min(low + stride, MOST_VALUE)] if low < MOST_VALUE else []
        if high - low == 1:
            return []
        return [max(high - stride, (low + high) // 2) if low == 0 else (low + high) // 2]


def _last_true(holds: Callable[[int], bool], most: int) -> int:
    """The largest value from 1 to `most` for which it holds, given that it holds up to a point. 0 if for none."""
    return bisect.bisect_left(range(1, most + 1), True, key=lambda value: not holds(value))


class _Predictor:
    """For one card."""

    def __init__(self, cap_bytes: int, runs: UncappedRuns, rounds: Rounds) -> None:
        self._runs, self._rounds = runs, rounds
        self._extrapolate_from(runs.first_values[1])
        for _ in range(_MOST_FURTHER_RUNS):
            limit = self._by_live_bytes(cap_bytes)
            if limit == MOST_VALUE:
                raise BadInput("the job's memory neither grows nor falls with {}, so there is no value to find")
            if not limit:
                break
            near = [value for value in runs.traces if value / _TRUSTED_REACH <= limit <= value * _TRUSTED_REACH]
            if not near:
                runs.run(limit)
            self._extrapolate_from(max(near, default=limit))
            if near:
                break

    def _extrapolate_from(self, value: int) -> None:
        traces = self._runs.traces
        nearest = min(set(traces) - {value}, key=lambda each: abs(each - value))
        self._line = Extrapolation(Trace.load(traces[value]), value, Trace.load(traces[nearest]), nearest)

    def _by_live_bytes(self, cap_bytes: int) -> int:
        """No allocator fits more than this."""
        return _last_true(lambda value: self._line.at(value).peak_live_bytes <= cap_bytes, MOST_VALUE)

    def largest(self, composed: Composed) -> int:
        spec, cap_bytes = resolve(composed.changed({"value": 1})), cap_bytes_of(composed)
        folder = self._rounds.folder / f"replays-{spec.allocator.name}"
        folder.mkdir(exist_ok=True)

        def replays(value: int) -> bool:
            self._line.at(value).save(trace := folder / "extrapolated.zip")
            context = replace(Context.starting(spec, folder), one_of_many=True)
            return complete(replay(context, trace, spec.allocator, folder, cap_bytes)).ending.oom is None

        limit = self._by_live_bytes(cap_bytes)
        lowest = max(limit - _TRIED_ONE_BY_ONE, 0)
        return next(filter(replays, range(limit, lowest, -1)), 0) or _last_true(replays, lowest)


def find_largest(configs: Sequence[Composed], runs: UncappedRuns, rounds: Rounds) -> list[Bracket]:
    brackets, cards = [], dict.fromkeys(composed.choices["device"] for composed in configs)
    for card in cards:
        on_card = [composed for composed in configs if composed.choices["device"] == card]
        predictor = _Predictor(cap_bytes_of(on_card[0]), runs, rounds)
        found = [Bracket(composed, predictor.largest(composed)) for composed in on_card]
        guesses = ", ".join(f"{each.guess} under {each.allocator}" for each in found)
        say(f"Replays predict {guesses}" + (f" on {card}" if len(cards) > 1 else ""))
        brackets += found
    settle(brackets, rounds)
    return brackets
