"""What the searches for a value share: the first runs without a cap, and the trials that settle each answer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...devices.units import format_bytes
from ...trials.conclusion import Conclusion
from ...trials.errors import BadInput
from ..config.composed import Composed
from ..config.resolve import resolve
from ..reports.terminal import say
from .rounds import FillsAnyCard, Rounds

MOST_VALUE = 1 << 24
_FIRST_VALUES = (4, 16)  # a batch of 1 often takes other kernels
_LEAST_FALL = 0.01  # of the peak, between the first two values


def cap_bytes_of(composed: Composed) -> int:
    spec = resolve(composed.changed({"value": 1}))
    if spec.cap_bytes is None:
        raise BadInput("fit needs a real or virtual GPU: the CPU has no budget to fit")
    return spec.cap_bytes


class UncappedRuns:
    """The job at a few values. All allocators and cards share them, since trials confirm what they predict."""

    def __init__(self, composed: Composed, rounds: Rounds) -> None:
        self._composed, self._rounds = composed, rounds
        self.peak_bytes: dict[int, int] = {}
        self.traces: dict[int, Path] = {}
        start = composed.config["value"]
        if start is not None and (type(start) is not int or not 1 <= start <= MOST_VALUE // 2):
            raise BadInput(f"value={start} is where fit starts, so it must be a whole number above 0")
        self.first_values = (start, 2 * start) if start else _FIRST_VALUES
        for value in self.first_values:
            try:
                self.run(value)
            except FillsAnyCard:
                raise
            except BadInput as error:
                hint = f"If the job does not accept {value}, give value=N: fit then starts at N and twice N"
                raise BadInput(f"{error}\n{hint}") from error

    def run(self, value: int) -> None:
        composed = self._composed.changed({"value": value})
        self.peak_bytes[value], self.traces[value] = self._rounds.run_uncapped(composed, f"value={value}")
        say(f"value={value} without a cap: live {format_bytes(self.peak_bytes[value])} (virtual GPU)")

    @property
    def memory_falls(self) -> bool:
        low, high = (self.peak_bytes[value] for value in self.first_values)
        return high < low * (1 - _LEAST_FALL)


@dataclass
class Search:
    """What trials have shown on one card, under one allocator."""

    composed: Composed
    guess: int
    results: dict[int, Conclusion] = field(default_factory=dict)

    @property
    def allocator(self) -> str:
        return self.composed.choices["allocator"]

    @property
    def card(self) -> str:
        return self.composed.choices["device"]

    @property
    def answer(self) -> int | None:
        """The best value that is known to fit: the largest, unless a search says otherwise."""
        return max((value for value, result in self.results.items() if result.fits_as_given), default=None)

    def to_try(self) -> list[int]:
        """Nothing once the answer is certain."""
        raise NotImplementedError


def settle(searches: Sequence[Search], rounds: Rounds, *, may_fail: bool = False) -> None:
    while wanted := [(search, value) for search in searches for value in search.to_try()]:
        trials = [search.composed.changed({"value": value}) for search, value in wanted]
        results = rounds.run(trials, report=False, may_fail=may_fail, rerun_uncapped=False, min_budget=False)
        for (search, value), result in zip(wanted, results, strict=True):
            search.results[value] = result
