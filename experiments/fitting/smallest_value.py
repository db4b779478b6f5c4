"""The smallest `value` with which a user's command fits, where memory falls as it grows: ranks, accumulation steps.

Memory is taken to be a fixed part plus one that the value divides. That predicts the answer, and trials settle it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..config.composed import Composed
from .rounds import Rounds
from .search import Search, UncappedRuns, cap_bytes_of, settle

_LARGEST_GUESS = 1024
_FAR = 64  # where no value is predicted to fit, the one that is tried
_REACH = 4  # times the guess, past which the search gives up
_MOST_FAILURES = 16


class Descent(Search):
    """Counts that the job refuses, such as those that do not divide its heads or its batch, are passed over."""

    @property
    def answer(self) -> int | None:
        return min((value for value, result in self.results.items() if result.fits_as_given), default=None)

    @property
    def failed(self) -> list[int]:
        """The values that might have been the answer, had the job run with them."""
        low, high = self._largest_too_small, self.answer or math.inf
        return sorted(value for value in self.results if low < value < high)

    @property
    def _largest_too_small(self) -> int:
        ran = [value for value, result in self.results.items() if result.is_decided]
        return max((value for value in ran if value < (self.answer or math.inf)), default=0)

    def to_try(self) -> list[int]:
        if not self.results:
            return [value for value in (self.guess - 1, self.guess) if value]
        low, last = self._largest_too_small, max(self.results)
        stride = 1 << max(len(self.results) - 2, 0)  # the prediction is near, so the first steps from it are short
        if self.answer is None:
            most = max(_REACH * self.guess, _FAR)
            further = 1 << last.bit_length() if self.failed else last + stride  # few jobs refuse a power of two
            return [min(further, most)] if last < most else []
        untried = [value for value in range(low + 1, self.answer) if value not in self.results]
        if not untried or len(self.failed) >= _MOST_FAILURES:
            return []
        return [untried[max(len(untried) - stride, len(untried) // 2) if low == 0 else len(untried) // 2]]


def fixed_and_divided_bytes(runs: UncappedRuns) -> tuple[float, float]:
    low, high = runs.first_values
    divided = (runs.peak_bytes[low] - runs.peak_bytes[high]) / (1 / low - 1 / high)
    return runs.peak_bytes[high] - divided / high, divided


def find_smallest(configs: Sequence[Composed], runs: UncappedRuns, rounds: Rounds) -> list[Descent]:
    fixed_bytes, divided_bytes = fixed_and_divided_bytes(runs)
    descents = []
    for composed in configs:
        room_bytes = cap_bytes_of(composed) - fixed_bytes
        guess = min(math.ceil(divided_bytes / room_bytes), _LARGEST_GUESS) if room_bytes > 0 else runs.first_values[1]
        descents.append(Descent(composed, guess))
    settle(descents, rounds, may_fail=True)
    return descents
