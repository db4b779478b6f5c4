"""The tests that a job makes of moving numbers, and the turn in which each will come out in a new way."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence

from .trend import Trend

_MOST_MISSES = 3  # in a row; after that a number is irregular
_MOST_FALSE_ALARMS = 2  # in a row
_LEAST_TELLING_LEAP = 8  # turns


class Condition:
    """One test at one place in the code, as one loop sees it."""

    def __init__(self, line: str, turn: int, value: float, leapt: int) -> None:
        self.line, self.trend = line, Trend(turn, value)
        self.is_local = False  # its number starts again whenever the loop does
        self.is_fresh = True  # it was seen only once, or has just changed its pace
        self.outcomes = 0  # that it was waiting for, and has had
        self.false_alarms = 0  # turns of an outer loop that were run for its sake, in vain
        self.haste = 1.0  # its pace from one run of the loop to the next, as a multiple of its trend's
        self._first = turn, value  # sighting in the latest run
        self._leapt = leapt  # the turns that the loop had leapt over when it was last seen
        self._stuck = 0  # leaps that left its number behind
        self._direction = 0.0  # in which it was moving then
        self._was_jumped = False  # a leap passed the one value that mattered

    def see(self, turn: int, value: float, leapt: int, began: int) -> bool:
        """`began` is the turn at which the loop last started. Returns whether it came out in a way of its own."""
        trend, before, leap = self.trend, self.trend.value, leapt - self._leapt
        self._leapt = leapt
        if trend.turn < began:
            self._begin_run(turn, value)
        if is_expected := trend.expects(turn, value):
            trend.see(turn, value)
        elif trend.turn < began and trend.rise * (value - before) < 0:
            self.is_local = True
            trend.restart(turn, value)
        elif (
            (trend.turn < began or (leap and trend.period > 1)) and trend.hits and self._is_near_its_trend(turn, value)
        ):
            self._was_jumped |= leap > 0 and self._jumps(before, value)
            trend.restart(turn, value)
        else:
            if leap >= max(_LEAST_TELLING_LEAP, 2 * trend.period) and trend.rise and not self.is_local:
                self._note_surprise(before, value, leap)
            elif leap and not trend.rise:
                self._was_jumped |= self._jumps(before, value)
            trend.see(turn, value)
        self.is_fresh = not is_expected and 0 < trend.misses < _MOST_MISSES
        return self._comes_out(before, value)

    def _begin_run(self, turn: int, value: float) -> None:
        trend, (first_turn, first_value) = self.trend, self._first
        self.is_local |= trend.value != value == first_value
        if trend.rise and trend.period > 1:
            self.haste = (value - first_value) * trend.period / ((turn - first_turn) * trend.rise)
        self._first = turn, value

    def _is_near_its_trend(self, turn: int, value: float) -> bool:
        """Each epoch may end with a short step."""
        expected = self.trend.at(turn)
        return abs(value - expected) <= max(abs(self.trend.rise), abs(expected - self.trend.value) / 2)

    def _note_surprise(self, before: float, value: float, leap: int) -> None:
        trend = self.trend
        if 0 <= (value - before) / trend.rise < leap / trend.period / 4:
            self._stuck, self._direction = self._stuck + 1, trend.rise
        self._was_jumped |= self._jumps(before, value)

    def earliest(self, target: int) -> int:
        """The turn in which it may come to its target, at its pace from run to run."""
        return self.trend.turn + int((target - self.trend.turn) / max(self.haste, 1))

    @property
    def lasts(self) -> bool:
        """Whether its number goes on from one run of the loop to the next, so that outer loops must heed it."""
        return not self.is_local and self.false_alarms < _MOST_FALSE_ALARMS

    @property
    def is_regular(self) -> bool:
        """Two sightings make a trend of integers. Floats need a third, since a clock rises too."""
        trend = self.trend
        is_proven = trend.hits > 0 or (isinstance(trend.rise, int) and trend.misses < _MOST_MISSES)
        return bool(trend.rise) and is_proven and self._stuck < 2

    def _comes_out(self, before: float, value: float) -> bool:
        raise NotImplementedError

    def _jumps(self, before: float, value: float) -> bool:
        return False

    def target(self, now: int) -> int | None:
        """The first turn from `now` on that has to run for its sake."""
        raise NotImplementedError

    def pass_by(self, turn: int) -> None:
        """Its turn has run, and the job did not come to it, as in `a and step > 5000`."""
        before = self.trend.value
        self.trend.see(turn, self.trend.at(turn))
        self._comes_out(before, self.trend.value)

    def begin_phase(self) -> None:
        """The job has changed, so what this leads to must be seen again."""
        raise NotImplementedError

    def is_out_of_reach(self) -> bool:
        raise NotImplementedError


class Threshold(Condition):
    """A number against fixed marks: `step >= 5000`, `epoch in milestones`, or an index at which a table changes."""

    def __init__(self, line: str, turn: int, value: float, leapt: int, marks: Sequence[float], *, exact: bool) -> None:
        super().__init__(line, turn, value, leapt)
        self.marks, self._exact = marks, exact
        self._zones, self._zones_ever = {self._zone(value)}, {self._zone(value)}
        self.is_news = False  # it has just come out as never before

    def _zone(self, value: float) -> int:
        """Odd on a mark, and even between two."""
        return bisect.bisect_left(self.marks, value) + bisect.bisect_right(self.marks, value)

    def _comes_out(self, before: float, value: float) -> bool:
        zone = self._zone(value)
        self.is_news = zone not in self._zones_ever
        self.outcomes += zone not in self._zones
        self._zones.add(zone)
        self._zones_ever.add(zone)
        return zone != self._zone(before)

    def _jumps(self, before: float, value: float) -> bool:
        low, high = sorted((self._zone(before), self._zone(value)))
        passed = set(range(low + 1, high)) - self._zones_ever
        if not self._exact or not isinstance(value, int):  # only what lies between two marks can be missed
            passed = {zone for zone in passed if zone % 2 == 0}
        return bool(passed)

    def target(self, now: int) -> int | None:
        if not self.is_regular:
            return None
        trend = self.trend
        rises = max(trend.rises_until(now - 1), 0) + 1
        for _ in range(2 * len(self.marks) + 1):
            value = trend.value + rises * trend.rise
            if self._zone(value) not in self._zones:
                return trend.turn_after(rises)
            if (mark := self._next_mark(value, trend.rise)) is None:
                return None
            rises = max(math.ceil((mark - trend.value) / trend.rise), rises + 1)
        return None

    def _next_mark(self, value: float, direction: float) -> float | None:
        if direction > 0:
            index = bisect.bisect_left(self.marks, value)
            return self.marks[index] if index < len(self.marks) else None
        index = bisect.bisect_right(self.marks, value)
        return self.marks[index - 1] if index else None

    def begin_phase(self) -> None:
        self._zones = {self._zone(self.trend.value)}

    def is_out_of_reach(self) -> bool:
        if self._was_jumped and self.trend.reversals == 0:
            return True
        is_left_behind = self._stuck > 0 and self.trend.reversals == 0
        mark = self._next_mark(self.trend.value, self._direction) if is_left_behind else None
        return mark is not None and self._zone(mark + math.copysign(1e-9, self._direction)) not in self._zones_ever


class Recurrence(Condition):
    """Something that happens every so often: `step % 500 == 0`, or `step // 500` going up."""

    def __init__(
        self, line: str, turn: int, value: float, leapt: int, modulus: float, rest: float, *, exact: bool
    ) -> None:
        super().__init__(line, turn, value, leapt)
        self.modulus, self.rest, self._exact = modulus, rest, exact
        self.is_owed = True
        self.has_work = False  # of its own on the card
        self.kept_bytes: list[int] = []  # by which each visit left the card fuller

    def kept_bytes_a_turn(self) -> float:
        return max(min(self.kept_bytes), 0) / self.turns_between if len(self.kept_bytes) > 1 else 0

    def _is_met_by(self, value: float) -> bool:
        past = (value - self.rest) % self.modulus
        return past == 0 if self._exact or self.trend.rise <= 0 else past < self.trend.rise

    def _comes_out(self, before: float, value: float) -> bool:
        if value == before or not self._is_met_by(value):
            return False
        self.outcomes, self.is_owed = self.outcomes + 1, False
        return self._exact or self.trend.period > 1 or abs(self.trend.rise) < self.modulus  # or it is in every turn

    @property
    def turns_between(self) -> int:
        rise, modulus = abs(self.trend.rise), self.modulus
        if self._exact and isinstance(rise, int) and isinstance(modulus, int):
            return modulus // math.gcd(rise, modulus) * self.trend.period
        return max(round(modulus / rise), 1) * self.trend.period

    def next_turn(self, now: int) -> int | None:
        if not self.is_regular:
            return None
        trend, modulus = self.trend, self.modulus
        rises = max(trend.rises_until(now - 1), 0) + 1
        value, rise = trend.value + rises * trend.rise, trend.rise
        missing = (self.rest - value) % modulus
        if self._exact and all(isinstance(each, int) for each in (missing, rise, modulus)):
            common = math.gcd(int(rise), int(modulus))
            if missing % common:
                return None
            cycle = int(modulus) // common
            return trend.turn_after(rises + int(missing) // common * pow(int(rise) // common, -1, cycle) % cycle)
        if self._is_met_by(value):
            return trend.turn_after(rises)
        return trend.turn_after(rises + math.ceil((missing if rise > 0 else modulus - missing) / abs(rise)))

    def last_turn(self, now: int, horizon: int) -> int | None:
        """Its last from `now` up to the horizon."""
        first = self.next_turn(now)
        if first is None or first > horizon:
            return None
        return self.next_turn(max(horizon - self.turns_between + 1, first))

    def target(self, now: int) -> int | None:
        return self.next_turn(now) if self.is_owed else None

    def begin_phase(self) -> None:
        self.is_owed = True

    def is_out_of_reach(self) -> bool:
        return self._stuck > 0 and self.outcomes == 0 and self.trend.reversals == 0
