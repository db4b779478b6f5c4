"""Decides at the head of each loop whether to leap, and how far."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from .conditions import Threshold
from .draws import Draws
from .iterators import Cursor, is_opaque, items_left
from .loops import Loop
from .state import Look
from .tables import Table
from .trend import Trend
from .work import AMOUNT, Work

_LEAST_SAVED = 3000  # work; a loop without steps is not disturbed for less
_LEAST_STEPS_SEEN = 2  # which show the pace of what counts steps, if a step takes several turns
_MOST_WAITS = 4  # turns in a row, for numbers to settle
_PILING_UP = 16 * AMOUNT  # work for which a loop without steps that keeps much is followed, to its OOM
_SHARE_THAT_MATTERS = 0.01  # of what is live
_ROOM_TAKEN = 0.9  # by one leap of growing tensors, so that it is the job's own request that finds the card full


@dataclass
class Running:
    """One run of a loop."""

    loop: Loop
    frame_id: int
    head: int
    body: frozenset[int]
    count_at_start: int
    idle_turns: int = 0  # in a row, without a launch
    waits: int = 0
    is_endless: bool = False
    horizon: float = math.inf  # its last turn before the job changes or ends


class Leaper:
    def __init__(self, work: Work, draws: Draws, modules: Collection[dict[str, Any]]) -> None:
        self._work, self._draws, self._modules = work, draws, modules
        self.running: list[Running] = []  # outermost first
        self._lists: dict[Hashable, Table] = {}
        self._steps_at_first_look: dict[Loop, int] = {}
        self.count_at_leap = self.steps_at_leap = 0
        self.inputs_are_settled: Callable[[], bool] = lambda: True
        self.keeper: tuple[float, str] = (0, "")  # the loop whose leaps left most out, and how much

    def begin(self, running: Running, length: float) -> None:
        for outer in self.running:
            if running.loop not in outer.loop.inner and running.loop.is_costly:
                outer.loop.inner[running.loop] = Trend(outer.loop.turn, running.loop.turn)
        self.running.append(running)
        running.loop.begin_run(length)

    def end(self) -> Running:
        running = self.running.pop()
        if running.loop.is_costly or running.loop.has_launched():
            self._draws.end_turn(running.loop)
            running.loop.end_run()
            self._note_news(running.loop)
        return running

    def innermost(self, *, major: bool) -> Loop | None:
        for each in reversed(self.running):
            if each.loop.is_major if major else each.loop.is_costly:
                return each.loop
        return None

    def note_sample(self, elements: int) -> None:
        """The size that a dataset's first sample has in this epoch."""
        if loop := self.innermost(major=True):
            loop.sample_sizes.see(elements)

    def end_turn(self, running: Running) -> None:
        loop, was_costly = running.loop, running.loop.is_costly
        tries_more = self._draws.end_turn(loop)
        loop.end_turn(is_ordinary=not tries_more and self.inputs_are_settled())
        if not was_costly:
            for outer in self.running[:-1]:
                outer.loop.inner.setdefault(loop, Trend(outer.loop.turn, loop.began))
        self._note_news(loop)
        if tries_more:  # also for one that is drawn only now and then
            running.waits, loop.has_news = 0, True
            for each in loop.recurrences():
                each.is_owed |= each in loop.happened

    def _note_news(self, loop: Loop) -> None:
        if loop.pass_by_aims() or any(isinstance(each, Threshold) and each.is_news for each in loop.happened):
            self._begin_phase(loop)

    def _begin_phase(self, loop: Loop) -> None:
        """What happens in an evaluation or a generation leaves the training around it as it was."""
        outermost = next((each.loop for each in self.running if each.loop.has_steps), loop) if loop.has_steps else loop
        for each in {loop, outermost, *outermost.inner, *loop.inner}:
            each.begin_phase()
        self._draws.begin_phase()

    def consider(self, running: Running, frame: FrameType, iterator: Any) -> None:
        loop, work = running.loop, self._work
        loop.count_inner_turns()
        left = items_left(iterator) if iterator is not None else math.inf
        if left <= 0 or not work.is_long(loop.cost * self._turns_known(loop, left)):
            loop.state.heads = 0
            return
        if iterator is not None and loop.turn > loop.began and is_opaque(iterator):
            loop.obstacle = "iterator"
        if loop.obstacle or (not loop.has_steps and 0 < loop.cost * left < _LEAST_SAVED):
            return
        look = loop.state.look(frame, iterator, self._modules, loop.turn)
        loop.has_explained_sizes |= not loop.has_steps and look.card_bytes_a_turn > 0
        if self._is_ready(running, look) and (turns := self._turns_to_leap(running, look)):
            self._leap(running, look, turns)

    def _turns_known(self, loop: Loop, left: float) -> float:
        """That it has yet to make. Without an iterator, a threshold is taken for its end."""
        if left < math.inf or loop.turn - loop.began not in (3, 16):
            return left if left < math.inf else 0
        turns = [turn for each, turn in loop.own_targets().items() if isinstance(each, Threshold)]
        return max(turns, default=loop.turn) - loop.turn

    def _items_to_skip(self, cursor: Cursor, loop: Loop) -> int:
        """Negative for any number. Going through a list is looking its rows up, one after the other."""
        if cursor.rows is None:
            return cursor.items_to_skip()
        if (key := (id(cursor.rows), len(cursor.rows))) not in self._lists:
            self._lists[key] = Table(cursor.rows, loop.line)
        table = self._lists[key]
        loop.has_explained_sizes |= bool(table.sizes)
        index = bisect.bisect_left(table.marks, cursor.position)
        if not table.is_read_whole:
            return 0
        return table.marks[index] - cursor.position if index < len(table.marks) else -1

    def _is_ready(self, running: Running, look: Look) -> bool:
        loop = running.loop
        steps_seen = self._work.steps - self._steps_at_first_look.setdefault(loop, self._work.steps)
        if loop.state.heads < (2 if loop.leapt else 3):
            return False
        if loop.has_steps and not (self._work.is_steady() and steps_seen >= _LEAST_STEPS_SEEN):
            return False
        is_unsettled = loop.has_news or look.has_news or look.is_unsettled() or loop.sizes_are_open()
        is_unsettled |= loop.may_have_begun_to_keep()
        running.waits = running.waits + 1 if is_unsettled else 0
        if 0 < running.waits <= _MOST_WAITS:
            return False
        return loop.has_steps or not look.collects_objects()

    def _turns_to_leap(self, running: Running, look: Look) -> int:
        loop = running.loop
        end = wanted = math.inf  # in turns from now
        for _, cursor, trend in look.cursors():
            pace = trend.rise / trend.period
            end = min(end, (cursor.left - 1) // pace) if cursor.left < math.inf else end
            if (items := self._items_to_skip(cursor, loop)) >= 0:
                wanted = min(wanted, items // pace)
        if look.card_bytes_a_turn or loop.kept_bytes_a_turn(0):
            loop.meet_thresholds_again()
        if loop.is_off_the_beat(loop.turn + end):
            return 0
        targets = loop.targets()
        changes = [turn for each, turn in targets.items() if isinstance(each, Threshold) and not each.is_local]
        outer = next((each for each in reversed(self.running[:-1]) if each.loop.has_steps and loop.has_steps), None)
        last = self._last_turn_inside(outer, loop) if outer else loop.turn + end
        running.horizon = min([last, *changes])
        stops = [*targets.values(), loop.late_turn(running.horizon), *loop.eves(loop.turn + end)]
        stops.append(loop.turn_to_measure(loop.turn + end if end < math.inf else max(changes, default=math.inf)))
        turns = min([end, wanted, *(turn - loop.turn for turn in stops)])
        running.is_endless = turns == math.inf and not any(cursor.give_up() for _, cursor, _ in look.cursors())
        if turns == math.inf:
            return 0
        turns = self._within_memory(running, look, max(int(turns), 0))
        if turns < 1 or (not loop.has_steps and turns * loop.cost < _LEAST_SAVED):
            turns = 0
        loop.take_aim(loop.turn + turns)
        if turns and turns == end and not outer and loop.inner and loop.has_steps:
            self._begin_phase(loop)  # the last epoch meets again what each epoch has
        return turns

    def _last_turn_inside(self, outer: Running, loop: Loop) -> float:
        """A short loop around it is run in full, and each of its turns may be the last."""
        return outer.loop.inner_horizon(loop, outer.horizon) if outer.loop.is_major else math.inf

    def _within_memory(self, running: Running, look: Look, turns: int) -> int:
        loop, work, grown_bytes = running.loop, self._work, look.card_bytes_a_turn
        keeps_much = loop.kept_bytes_a_turn(grown_bytes) * turns > _SHARE_THAT_MATTERS * work.live_bytes()
        if keeps_much and not loop.has_steps and work.count() - running.count_at_start < _PILING_UP:
            return 0
        if grown_bytes:  # and the last turns are run, in which the largest tensors replace each other
            return max(min(turns - 2 * (turns > 2), int(_ROOM_TAKEN * work.spare_bytes() / grown_bytes)), 0)
        return turns

    def _leap(self, running: Running, look: Look, turns: int) -> None:
        loop, work = running.loop, self._work
        kept_bytes = int(turns * loop.kept_bytes_a_turn(look.card_bytes_a_turn))
        self.keeper = max(self.keeper, (kept_bytes, loop.line))
        periods = {each.turns_between for each in loop.recurrences()} | look.periods()
        work.note_leap(loop.leap(turns), kept_bytes, look.repeated_on_host(turns, periods))
        look.move(turns, periods)
        if loop.has_steps:
            self.count_at_leap, self.steps_at_leap = work.count(), work.steps
        running.waits = 0
