"""Follows a job's Python instruction by instruction, through `sys.settrace`, and finds the turns of its loops."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Hashable
from types import CodeType, FrameType
from typing import Any

import torch

from ..values.operators import hide_from_dynamo
from ..values.source_lines import is_users, shortened
from .calls import CALLED_NAMES, Calls
from .draws import Draws
from .instructions import LoopCode, Plan, plan_of
from .iterators import items_left
from .leaper import Leaper, Running
from .loops import Loop
from .observer import Observer
from .slots import Slots
from .whose import is_followed
from .work import Work

Tracer = Callable[[FrameType, str, Any], Any]

# Nothing under these is followed: an import, a compilation, and our own draws.
_ASIDE = {
    "_find_and_load": "importlib",
    "_compile": "torch._dynamo.convert_frame",
    "_sample": "alloclab.probe",
}
# Under these, which make a batch, only some of the user's comparisons are.
_MAKE_A_BATCH = {"_next_data": "torch.utils.data", "next_worst": "alloclab.probe", "_first_sample": "alloclab.probe"}
# No loop under these is leapt: one over layers, or over parameters.
_ONE_PIECE = {"_call_impl": "torch.nn", "wrapper": "torch.optim", "_engine_run_backward": "torch.autograd"}
_MOST_CALLS = {False: 8, True: 256}  # in one turn, of a function of a library's and of the user's
_MOST_IDLE_TURNS = 1000  # after which a loop that launches nothing is only watched for its end


def _is_one_of(frame: FrameType, functions: dict[str, str]) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(functions.get(frame.f_code.co_name, " "))


def _is_inside_one_piece(frame: FrameType | None) -> bool:
    while frame and not _is_one_of(frame, _ONE_PIECE):
        frame = frame.f_back
    return frame is not None


class _Function:
    """One that is followed."""

    def __init__(self, code: CodeType, tracer: Tracer | None, most_calls: int) -> None:
        self.code, self.tracer, self.most_calls = code, tracer, most_calls  # the code is kept, and so is its id
        self.calls, self.beat = 0, -1


class Follower:
    def __init__(self, work: Work, *, worst_luck: bool) -> None:
        self._work = work
        self._files: dict[str, bool] = {}  # whether each is followed
        self._functions: dict[int, _Function] = {}  # by the id of the code
        self._plans: dict[int, Plan] = {}
        self._modules: dict[int, dict[str, Any]] = {}  # the globals of the user's
        self._is_aside = self._makes_a_batch = False
        self._beat = 0  # counts the turns of all loops that can leap
        self.loops: dict[Hashable, Loop | None] = {}
        self.draws = Draws(work, worst=worst_luck)
        self.leaper = Leaper(work, self.draws, self._modules.values())
        self.observer = Observer(self.leaper)
        self.calls = Calls(self.leaper, self.observer, self.draws)
        self.on_end_of_run: Callable[[Loop], None] = lambda _: None
        self.error = ""  # of our own, after which nothing is followed
        self.is_on = False

    def start(self) -> None:
        """On this thread, and also in the functions that are running now."""
        self.is_on = True
        self._work.start()
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]  # this one would make a cycle
        sys._getframe().f_trace_opcodes = True  # or Python 3.12 would report none
        sys.settrace(self._on_call)
        for frame in reversed(frames):
            if self._is_followed(frame) and self._enter(frame):
                for code in self._plans[id(frame.f_code)].loops_around(frame.f_lasti):
                    self._begin_loop(frame, code, is_under_way=True)

    def stop(self) -> None:
        if self.is_on:
            self.is_on = False
            sys.settrace(None)

    def _is_followed(self, frame: FrameType) -> bool:
        file = frame.f_code.co_filename
        if (known := self._files.get(file)) is None:
            known = self._files[file] = is_followed(file, frame.f_globals)
        return known

    def _on_call(self, frame: FrameType, _event: str, _argument: Any) -> Tracer | None:
        if self._is_aside:
            return None
        code = frame.f_code
        if self._files.get(code.co_filename) is not False and self._is_followed(frame):
            return (
                None if self._makes_a_batch and not is_users(code.co_filename, frame.f_globals) else self._enter(frame)
            )
        if code.co_name in _ASIDE and _is_one_of(frame, _ASIDE):
            self._is_aside, frame.f_trace_lines = True, False
            return self._until_back
        if code.co_name in _MAKE_A_BATCH and not self._makes_a_batch and _is_one_of(frame, _MAKE_A_BATCH):
            self._makes_a_batch, frame.f_trace_lines = True, False
            return self._until_back
        return None

    def _until_back(self, _frame: FrameType, event: str, _argument: Any) -> Tracer:
        """A batch may be the cause of something that is aside, and never the other way round."""
        if event == "return":
            self._makes_a_batch &= self._is_aside
            self._is_aside = False
        return self._until_back

    def _enter(self, frame: FrameType) -> Tracer | None:
        if (function := self._functions.get(id(frame.f_code))) is None:
            function = self._functions[id(frame.f_code)] = self._study(frame)
        if function.beat != self._beat:
            function.beat, function.calls = self._beat, 0
        function.calls += 1
        is_spent = function.calls > (1 if self._makes_a_batch else function.most_calls)
        if function.tracer is None or is_spent or torch._C._are_functorch_transforms_active():  # no tensor is plain
            frame.f_trace = None  # a generator keeps the one that it had
            return None
        frame.f_trace = function.tracer  # first, or Python 3.13 may report none of this call's instructions
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        return function.tracer

    def _study(self, frame: FrameType) -> _Function:
        code, is_own = frame.f_code, is_users(frame.f_code.co_filename, frame.f_globals)
        if is_own and "__name__" in frame.f_globals:
            self._modules[id(frame.f_globals)] = frame.f_globals
        plan = self._plans[id(code)] = plan_of(code, CALLED_NAMES)
        watches = plan.watches

        def trace(frame: FrameType, event: str, _argument: Any) -> Tracer:
            if (frame.f_lasti in watches if event == "opcode" else plan.loops) and self.is_on:
                self._on_event(frame, event, plan)
            return trace

        hide_from_dynamo(trace)
        return _Function(code, trace if watches else None, _MOST_CALLS[is_own])

    def _on_event(self, frame: FrameType, event: str, plan: Plan) -> None:
        """An error here would be raised in the job."""
        try:
            if self._makes_a_batch:
                for watch in plan.watches[frame.f_lasti] if event == "opcode" else ():
                    self.observer.see_in_a_dataset(frame, watch)
            elif event == "return":
                self._end_loops(frame, None)
            elif event == "line":
                self._while_idle(frame)
            elif event == "opcode":
                for watch in plan.watches[frame.f_lasti]:
                    if watch.kind == "exit":
                        self._end_loops(frame, frame.f_lasti)
                    elif watch.kind == "head":
                        self._at_head(frame, plan.loops[frame.f_lasti])
                    elif watch.kind == "callable":
                        self.calls.see(frame, watch)
                    else:
                        self.observer.see(frame, watch)
        except torch.OutOfMemoryError:  # of a tensor that was grown: the job would have run out too
            raise
        except Exception as error:
            traceback.print_exception(error)
            self.error = repr(error)
            self.stop()

    def _end_loops(self, frame: FrameType, offset: int | None) -> None:
        running = self.leaper.running
        while running and running[-1].frame_id == id(frame) and offset not in running[-1].body:
            if running[-1].loop.is_major:
                self.on_end_of_run(running[-1].loop)
            self.leaper.end()

    def _while_idle(self, frame: FrameType) -> None:
        running = self.leaper.running[-1] if self.leaper.running else None
        if not running or running.frame_id != id(frame) or frame.f_lasti not in running.body:
            self._end_loops(frame, frame.f_lasti)
        elif not running.loop.has_launched():
            return
        frame.f_trace_lines, frame.f_trace_opcodes = False, True

    def _at_head(self, frame: FrameType, code: LoopCode) -> None:
        leaper = self.leaper
        running = leaper.running[-1] if leaper.running else None
        if running is None or (running.frame_id, running.head) != (id(frame), code.head):
            if (running := self._begin_loop(frame, code)) and running.loop.is_major:
                self._consider(running, frame, code)
            return
        running.idle_turns = 0 if running.loop.has_launched() else running.idle_turns + 1
        if running.idle_turns > _MOST_IDLE_TURNS and not running.loop.is_costly:
            frame.f_trace_lines, frame.f_trace_opcodes = True, False
        if running.loop.is_costly or not running.idle_turns:
            leaper.end_turn(running)
            if running.loop.is_major:
                self._consider(running, frame, code)
            running.loop.begin_turn()

    def _consider(self, running: Running, frame: FrameType, code: LoopCode) -> None:
        self._beat += 1
        self.leaper.consider(running, frame, _iterator_of(frame, code))

    def _begin_loop(self, frame: FrameType, code: LoopCode, *, is_under_way: bool = False) -> Running | None:
        caller = frame.f_back
        key = id(frame.f_code), code.head, caller and id(caller.f_code), caller and caller.f_lasti
        if key not in self.loops:
            line = shortened(f"{frame.f_code.co_filename}:{code.line}")
            self.loops[key] = None if _is_inside_one_piece(frame) else Loop(line, self._work)
        if (loop := self.loops[key]) is None:
            return None
        loop.is_costly |= is_under_way
        iterator = _iterator_of(frame, code)
        running = Running(loop, id(frame), code.head, code.body, self._work.count())
        self.leaper.begin(running, float("inf") if iterator is None else items_left(iterator) + is_under_way)
        return running


def _iterator_of(frame: FrameType, code: LoopCode) -> Any:
    return None if code.iterator_slot is None else Slots(frame)[code.iterator_slot]


for _each in (Follower._on_call, Follower._until_back):
    hide_from_dynamo(_each)
