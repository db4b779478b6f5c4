"""How the size of a loop's work, or a number that may become one, goes from turn to turn."""

from __future__ import annotations

_FEW_SIZES = 6  # that seldom come in order by chance
_SHARE_THAT_MATTERS = 0.02
_MOST_BEND, _ROUNDING_ERROR = 0.05, 1e-12  # of a rise, and of a value


def _are_in_order(sizes: list[int]) -> bool:
    return sizes in (sorted(sizes), sorted(sizes, reverse=True))


class Course:
    """Sizes that only rise or only fall have their extreme in the first turn or the last."""

    def __init__(self) -> None:
        self.moves = False  # within a phase: it has risen much, or begun to creep one way
        self.is_out_of_order = False
        self._sizes: list[int] = []  # of this phase, each well apart from the one before
        self._first_sizes: list[int] = []  # of this phase: up to three, each other than the one before
        self._has_just_changed = False
        self._seen = 0

    def see(self, size: int) -> None:
        self._seen += 1
        self._has_just_changed = len(self._first_sizes) < 3 and self._first_sizes[-1:] != [size]
        if self._has_just_changed:
            self._first_sizes.append(size)
            self.moves |= len(self._first_sizes) == 3 and _are_in_order(self._first_sizes)
        if not self._sizes or abs(size - self._sizes[-1]) > _SHARE_THAT_MATTERS * size:
            self._sizes.append(size)
            self.moves |= size > self._sizes[0]
            self.is_out_of_order |= not _are_in_order(self._sizes)

    def is_open(self) -> bool:
        """Whether more turns are needed to tell sizes that are alike, that rise and that vary."""
        may_creep = self._has_just_changed and len(self._first_sizes) == 2
        return self._seen == 1 or may_creep or (1 < len(self._sizes) < _FEW_SIZES and not self.is_out_of_order)

    def begin_phase(self) -> None:
        self._sizes, self._first_sizes = [], []


class Curve:
    """A number that bends smoothly, as arithmetic on a counter does and a clock does not. If it is seen to rise and to
    fall, its top or bottom lies between two turns that ran, however alike their sizes were."""

    def __init__(self, line: str, value: float, run: int) -> None:
        self.line, self._value, self._run = line, value, run
        self._rise = 0.0
        self._is_smooth = self._moves_within_runs = False
        self.has_turned = False

    def see(self, value: float, run: int) -> None:
        rise, is_a_new_run = value - self._value, run != self._run
        self._value, self._run = value, run
        if not rise or (is_a_new_run and self._moves_within_runs):  # it may have started again
            return
        self._moves_within_runs |= not is_a_new_run
        self._is_smooth |= _ROUNDING_ERROR * abs(value) < abs(rise - self._rise) < _MOST_BEND * abs(rise)
        self.has_turned |= self._is_smooth and rise * self._rise < 0
        self._rise = rise
