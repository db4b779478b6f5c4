"""How the size of a loop's work goes from turn to turn."""

from __future__ import annotations

_FEW_SIZES = 6  # that seldom come in order by chance
_SHARE_THAT_MATTERS = 0.02


class Course:
    """Sizes that only rise or only fall have their extreme in the first turn or the last."""

    def __init__(self) -> None:
        self.moves = False  # within a phase, if only by a little
        self.is_out_of_order = False
        self._sizes: list[int] = []  # of this phase, each well apart from the one before
        self._latest = 0
        self._seen = 0

    def see(self, size: int) -> None:
        self._seen += 1
        self.moves |= bool(self._sizes) and size != self._latest
        self._latest = size
        if not self._sizes or abs(size - self._sizes[-1]) > _SHARE_THAT_MATTERS * size:
            self._sizes.append(size)
        self.is_out_of_order |= self._sizes not in (sorted(self._sizes), sorted(self._sizes, reverse=True))

    def is_open(self) -> bool:
        """Whether more turns are needed to tell sizes that are alike, that rise and that vary."""
        return self._seen == 1 or (1 < len(self._sizes) < _FEW_SIZES and not self.is_out_of_order)

    def begin_phase(self) -> None:
        self._sizes = []
