"""Shortens a job's DataLoaders: a few ordinary batches, then the largest, and then the end of the epoch."""

from __future__ import annotations

import copy
import dis
import inspect
import itertools
import math
from collections import deque
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from ...devices.patching import Original, callers_frame, wrap
from ..hooks import Hooks
from ..training.phases import Phases
from ..training.steps import StepCounter
from ..values.host_values import host_values
from ..values.source_lines import caller, is_users, shortened, users_line
from .batches import Sizes, all_ranks_batches, has_fixed_batches, is_on_card, read_ahead, sizes_of
from .work import AMOUNT, Work

_ITERATOR = "torch.utils.data.dataloader:_BaseDataLoaderIter"
_FOR = dis.opmap["FOR_ITER"]
_LEAST_EVALUATED = 4  # batches
_EVALUATION, _GROWING_EVALUATION = AMOUNT // 4, AMOUNT * 16  # the work after which one is cut short
_SHARE_THAT_MATTERS = 0.01  # of what is live


@dataclass
class _Data:
    """What is known of one dataset, whatever loaders and epochs read it."""

    dataset: Any
    line: str
    batch_size: int
    seen: Sizes = ()  # the most of each, in the batches that the job was given
    on_card: bool = False
    epochs: int = 0  # in which the job made a step
    was_read_ahead: bool = False
    unread_after: int | None = None
    are_alike: bool = False  # its batches, as far as they were read ahead
    has_fixed_batches: bool = False
    has_other_readers: bool = False  # ranks that get other batches
    step_elements: set[int] = field(default_factory=set)  # that operators made from a batch to the end of its step
    was_read_whole: bool = False  # by the job
    larger: deque[Any] = field(default_factory=deque)  # that the job is yet to get
    is_shortened: bool = False
    in_epochs: bool = False  # a `for` loop reads it, so it can end at any time

    def has_shown_its_largest(self) -> bool:
        """A shuffle makes other batches each time. Steps that differ on equal batches take their sizes elsewhere."""
        if self.larger or self.unread_after is not None or not (self.was_read_ahead or self.was_read_whole):
            return False
        return len(self.step_elements) <= 1 if self.are_alike else self.has_fixed_batches


@dataclass
class _Epoch:
    """One pass over a loader."""

    loader: DataLoader[Any]
    data: _Data
    first_step: int
    first_work: int
    given: int = 0
    has_stepped: bool = False
    live_bytes: deque[int] = field(default_factory=lambda: deque(maxlen=_LEAST_EVALUATED))

    def batches_left(self) -> float:
        try:
            return len(self.loader) - self.given
        except TypeError:
            return math.inf


def _is_read_by_a_for_loop(frame: FrameType | None) -> bool:
    """Libraries wrap a loader in generators. One of the user's may start it again for ever, and `next` cannot end."""
    while frame and (frame.f_code.co_flags & inspect.CO_GENERATOR or frame.f_code.co_name == "__next__"):
        if frame.f_code.co_name not in ("__iter__", "__next__") and is_users(frame.f_code.co_filename, frame.f_globals):
            return False
        frame = frame.f_back
    return frame is not None and frame.f_code.co_code[frame.f_lasti] == _FOR


class Loaders:
    def __init__(self, hooks: Hooks, counter: StepCounter, phases: Phases, work: Work) -> None:
        self._hooks, self._counter, self._phases, self._work = hooks, counter, phases, work
        self._datasets: dict[int, _Data] = {}
        self._is_reading_ahead = False
        self._last_larger_step = -2  # in which the job was given such a batch
        self._last_batch: tuple[_Data, int] | None = None  # whose it was, and the elements made until then
        counter.after_each.append(self._step_is_over)
        wrap("torch.utils.data:DataLoader.__init__")(self._construct_then_note)
        # Persistent workers have one iterator for all epochs, and reset it.
        wrap(f"{_ITERATOR}.__init__", f"{_ITERATOR}._reset")(self._begin_epoch)
        wrap(f"{_ITERATOR}.__next__")(self._next_batch)

    def _construct_then_note(self, construct: Original, loader: DataLoader[Any], *args: Any, **kwargs: Any) -> None:
        construct(loader, *args, **kwargs)
        self._data_of(loader)

    def _begin_epoch(self, begin: Original, iterator: Any, loader: DataLoader[Any], *args: Any, **kwargs: Any) -> None:
        epoch = _Epoch(loader, self._data_of(loader), self._counter.done, self._work.count())
        iterator.alloclab_epoch = None if self._is_reading_ahead else epoch
        begin(iterator, loader, *args, **kwargs)

    def _next_batch(self, fetch: Original, iterator: Any) -> Any:
        if not (epoch := iterator.alloclab_epoch):
            return fetch(iterator)
        self._prepare(epoch, callers_frame())
        try:
            batch = fetch(iterator)
        except StopIteration:
            epoch.data.was_read_whole = True
            raise
        return self._in_place_of(batch, epoch)

    def _data_of(self, loader: DataLoader[Any]) -> _Data:
        if id(loader.dataset) not in self._datasets:
            line = shortened(users_line() or caller())
            self._datasets[id(loader.dataset)] = _Data(loader.dataset, line, loader.batch_size or 1)
        return self._datasets[id(loader.dataset)]

    def _prepare(self, epoch: _Epoch, reader: FrameType) -> None:
        """Raises StopIteration if the epoch has shown all that it can."""
        if not self._counter.done:
            return
        if steps := self._counter.done - epoch.first_step:
            ends = self._training_ends(epoch, steps, reader)
        else:
            ends = not epoch.data.epochs and self._evaluation_ends(epoch, reader)
        if ends and not epoch.data.larger:
            self._work.note_shortening()
            raise StopIteration

    def _training_ends(self, epoch: _Epoch, steps: int, reader: FrameType) -> bool:
        data = epoch.data
        if not epoch.has_stepped:
            epoch.has_stepped, data.in_epochs = True, _is_read_by_a_for_loop(reader)
            data.epochs += 1
            data.has_fixed_batches = has_fixed_batches(epoch.loader)
        if not data.is_shortened and self._work.is_steady():
            batches_a_step = max(epoch.given // steps, 1)
            steps_left = epoch.batches_left() / batches_a_step
            # A trainer's own count of steps may go on for many epochs.
            data.is_shortened = self._work.has_no_room_for(steps_left) and (steps_left > 1 or not data.in_epochs)
            if data.is_shortened or all_ranks_batches(epoch.loader):
                self._read_ahead(epoch, batches_a_step, is_cut_short=data.is_shortened)
        return data.is_shortened and data.in_epochs

    def _evaluation_ends(self, epoch: _Epoch, reader: FrameType) -> bool:
        """One that keeps something of each batch is what runs out of memory, so it goes on much longer."""
        if not torch.is_grad_enabled():
            self._phases.begin_evaluation()
        epoch.live_bytes.append(live_bytes := self._work.live_bytes())
        work = self._work.count() - epoch.first_work
        if epoch.given < _LEAST_EVALUATED or (work < _EVALUATION and not self._work.is_done()):
            return False
        growth = min(after - before for before, after in itertools.pairwise(epoch.live_bytes))
        keeps_much = growth > 0 and growth * epoch.batches_left() > _SHARE_THAT_MATTERS * live_bytes
        if (keeps_much and work < _GROWING_EVALUATION) or epoch.batches_left() < _LEAST_EVALUATED:
            return False
        if not _is_read_by_a_for_loop(reader) and not _is_lightnings(reader):
            return False
        self._read_ahead(epoch, 1, is_cut_short=True)
        if keeps_much and not epoch.data.larger:
            self._hooks.found("long_evaluation", line=epoch.data.line, batches=epoch.given, size_bytes=growth)
        return True

    def _read_ahead(self, epoch: _Epoch, batches_a_step: int, *, is_cut_short: bool) -> None:
        data = epoch.data
        data.has_other_readers = bool(all_ranks_batches(epoch.loader))
        if data.was_read_ahead or (data.was_read_whole and not data.has_other_readers):
            return
        data.was_read_ahead = True
        if data.on_card:  # reading would take memory there
            data.unread_after = epoch.given
            return
        self._is_reading_ahead = True
        try:
            read = read_ahead(epoch.loader, data.seen, stops_if_alike=is_cut_short)
        finally:
            self._is_reading_ahead = False
        larger, data.unread_after, data.are_alike = read.larger, read.unread_after, read.are_alike
        # Whole steps, in which each also meets the gradients of a batch before it.
        count = len(larger) if batches_a_step == 1 else math.ceil(2 * len(larger) / batches_a_step) * batches_a_step
        data.larger.extend(
            itertools.islice(itertools.cycle(each for each in larger for _ in range(min(batches_a_step, 2))), count)
        )

    def _in_place_of(self, batch: Any, epoch: _Epoch) -> Any:
        data = epoch.data
        if data.larger:
            batch, self._last_larger_step = copy.deepcopy(data.larger.popleft()), self._counter.done
        epoch.given += 1
        self._work.batches += 1
        sizes = sizes_of(batch)
        data.seen, data.on_card = tuple(map(max, sizes, data.seen or sizes)), data.on_card or is_on_card(batch)
        self._last_batch = data, _elements_made()
        return batch

    def _step_is_over(self, step: int) -> None:
        """The first step also makes the optimizer's state, and a shortened job goes on to other work."""
        if self._last_batch and step > 1 and "shortened_at" not in self._hooks.figures:
            data, before = self._last_batch
            data.step_elements.add(_elements_made() - before)
        self._last_batch = None

    def _training(self) -> list[_Data]:
        return [data for data in self._datasets.values() if data.epochs]

    def have_given_the_largest(self) -> bool:
        return all((data.was_read_ahead or data.was_read_whole) and not data.larger for data in self._training())

    def have_more_to_show(self) -> bool:
        has_used_the_largest = self._counter.done > self._last_larger_step + 1  # a wrapper may be a batch ahead
        in_first_epoch = any(data.in_epochs and data.epochs < 2 for data in self._training())
        return in_first_epoch or not (self.have_given_the_largest() and has_used_the_largest)

    def name_what_was_not_read(self) -> None:
        for data in self._datasets.values():
            if data.unread_after is not None and (data.has_other_readers or not data.was_read_whole):
                self._hooks.found("long_loader", line=data.line, batches=data.unread_after)

    def name_what_was_not_seen(self, *, trainer_was_asked: bool) -> None:
        datasets = list(self._datasets.values())
        if self._training() and all(data.has_shown_its_largest() for data in self._training()):
            self._phases.saw("largest_batch")
        evaluated = max((data.batch_size for data in datasets if data.seen and not data.epochs), default=0)
        for data in datasets:
            is_unread = not data.seen and not isinstance(data.dataset, IterableDataset)  # that one may be wrapped
            if is_unread and data.batch_size > evaluated and not trainer_was_asked:
                self._hooks.found("unread_loader", line=data.line)


def _is_lightnings(reader: FrameType) -> bool:
    return "lightning" in reader.f_globals.get("__name__", "").partition(".")[0]


def _elements_made() -> int:
    values = host_values()
    return values.elements_made if values else 0
