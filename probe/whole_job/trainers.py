"""Says when a library's trainer is to be asked for one evaluation, one save and one more step."""

from __future__ import annotations

from .loaders import Loaders
from .work import Work


class Trainers:
    def __init__(self, work: Work, loaders: Loaders) -> None:
        self._work, self._loaders = work, loaders
        self.are_in_charge = False

    def is_time_to_ask(self, steps_left: float) -> bool:
        self.are_in_charge = True
        if steps_left <= 2 or not self._work.has_no_room_for(steps_left):
            return False
        self._work.is_in_a_hurry = True  # so that its loader is read ahead
        if not self._loaders.have_given_the_largest():
            return False
        self._work.note_shortening()
        return True
