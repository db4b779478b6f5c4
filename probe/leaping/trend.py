"""How a number moves as a loop turns."""

from __future__ import annotations

import math

_MOST_SLIPS = 2  # one rise that is late makes two


class Trend:
    """It rises by `rise` every `period` turns. A step counter has a period of 1, and a count of epochs that of an
    epoch. A number that is only seen now and then has the period of its sightings."""

    __slots__ = ("_has_changed", "hits", "misses", "period", "reversals", "rise", "since", "slips", "turn", "value")

    def __init__(self, turn: int, value: float) -> None:
        self.turn, self.value, self.since = turn, value, turn  # `since` is when it last changed
        self.rise: float = 0
        self.period = 1
        self.hits = 0  # changes in a row that came as expected
        self.misses = 0  # and that did not
        self.slips = 0  # since the last hit: rises off the beat, as when an epoch's end cuts an accumulation short
        self.reversals = 0
        self._has_changed = False

    def rises_until(self, turn: int) -> int:
        return (turn - self.since) // self.period - (self.turn - self.since) // self.period

    def at(self, turn: int) -> float:
        return self.value + self.rise * self.rises_until(turn)

    def turn_after(self, rises: int) -> int:
        """In which it has risen so many more times."""
        return self.since + ((self.turn - self.since) // self.period + rises) * self.period

    def expects(self, turn: int, value: float) -> bool:
        expected = self.at(turn)
        if isinstance(value, int) or not self.rise:
            return value == expected
        return math.isclose(value - self.value, expected - self.value, rel_tol=1e-6)

    def see(self, turn: int, value: float) -> bool:
        """Returns whether it was as expected."""
        if is_expected := self.expects(turn, value):
            if value != self.value:
                self.hits, self.misses, self.slips = self.hits + 1, 0, 0
                self.since = self.turn_after(0) + self.rises_until(turn) * self.period
        elif self._only_slips(turn, value):
            self.slips += 1
            self.since = self.since if value == self.value else turn
        elif value == self.value:
            self.rise, self.hits, self.misses = 0, 0, self.misses + 1
        elif self.since < self.turn and not self._has_changed:  # nothing shows how long it had stood still
            self.since, self.misses = turn, self.misses + 1
        else:
            self.reversals += (value - self.value) * self.rise < 0
            self.rise, self.period, self.since = value - self.value, max(turn - self.since, 1), turn
            self.hits, self.misses = 0, self.misses + 1
        self._has_changed |= value != self.value
        self.turn, self.value = turn, value
        return is_expected

    def _only_slips(self, turn: int, value: float) -> bool:
        is_a_staircase = self.period > 1 and self.hits > 0 and turn - self.turn <= self.period
        return is_a_staircase and self.slips < _MOST_SLIPS and value - self.value in (0, self.rise)

    def restart(self, turn: int, value: float) -> None:
        """It begins anew, as a batch's index does in each epoch, and will rise as before."""
        self.turn, self.value, self.since = turn, value, turn
