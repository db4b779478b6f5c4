"""The trial's presence inside one process of a user's job, from its import of torch to its end."""

from __future__ import annotations

import atexit
import contextlib
import gc
import itertools
import os
import re
import resource
import shlex
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from ..allocators import Allocator, AllocatorError
from ..allocators.plan import Plan
from ..allocators.planned import Planned
from ..devices import DeviceError
from ..devices.torch_names import current, patch, require_torch_names
from ..traces.record import listen_for_drains
from ..trials.child import STOP_SIGNAL, kill_descendants
from ..trials.errors import Unsupported
from ..trials.records.files import PLAN
from ..trials.records.options import ScriptOptions
from ..trials.records.spec import read_spec
from ..trials.worker.session import Session
from .hooks import Hooks
from .in_rehearsal import comes_of_refusal
from .patches.own_settings import AllocatorSettings
from .process_report import ENOUGH_SEEN, PROCESSES, ProcessReport

_exit = os._exit
_LONGEST_COMMAND = 120


def _command() -> str:
    """Up to its first flag, whose value may be a secret."""
    first, *others = sys.orig_argv[1:] or [""]
    plain = [] if first == "-c" else itertools.takewhile(re.compile(r"\w[\w./-]*|/[\w./-]+").fullmatch, others)
    return shlex.join([first, *plain])[:_LONGEST_COMMAND]


class AttachedProcess:
    """Made just before torch is imported. CUDA starts when the job starts it, as it would on a card."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._spec = read_spec(self._folder)
        self._session = Session(self._spec, self._folder)
        self._session.result["notes"] = []  # the worker has the spec's
        self._error: BaseException | None = None
        self._running_last_calls = False
        self._hooks = Hooks(self._session, self._spec.options_as(ScriptOptions), self._refuse, self._end_early)
        self._begin_report()
        self._settings = None
        if self._spec.device.kind != "cpu":
            allocator = self._spec.allocator.create()
            if isinstance(allocator, Planned):
                allocator.in_use = Plan.load(self._folder / PLAN)
            self._settings = AllocatorSettings(allocator, self._spec, self._session.result)
            self._load_virtual_gpu()
        self._watch_for_the_end()

    def _load_virtual_gpu(self) -> None:
        """The machine has as many cards as the job's own CUDA_VISIBLE_DEVICES lists."""
        listed = os.environ.get("CUDA_VISIBLE_DEVICES", "").strip(", ").split(",")
        self._session.load_virtual_gpu()
        if self._session.gpu and not self._spec.real_numbers:
            self._session.gpu.show_cards(len(listed))

    def torch_is_imported(self) -> None:
        import torch

        if self._settings is None:
            self._session.limit_threads()
            self._begin_measuring(None)
            self._adapt_the_job()
            return
        listen_for_drains()
        with self._refusing():
            require_torch_names()
        start_cuda, settings = current("torch._C:_cuda_init"), self._settings

        def prepare_then_start() -> None:
            with self._refusing():
                settings.prepare()
            start_cuda()

        patch("torch._C:_cuda_init", prepare_then_start)
        torch.cuda._lazy_call(self._cuda_has_started)
        settings.watch_torch()
        from .patches.script_guards import answer_pool_calls, answer_snapshot_calls

        answer_snapshot_calls(self._session)
        answer_pool_calls(self._session, self._refuse)
        self._session.follow_values(foreign_code=True)
        self._adapt_the_job()

    def _adapt_the_job(self) -> None:
        from . import compiling, ranks, training, weights

        for part in (compiling, ranks, weights, training):
            part.install(self._hooks)

    def _cuda_has_started(self) -> None:
        import torch
        from torch.utils._python_dispatch import _disable_current_modes

        assert self._settings
        # The job may be inside modes of its own, which must not see the tensor that proves the allocator.
        with self._refusing(), _disable_current_modes(), torch._C.DisableTorchFunction():
            self._begin_measuring(self._settings.open())

    def _begin_measuring(self, allocator: Allocator | None) -> None:
        self._session.begin_measuring(allocator)
        self._session.report("script")
        self._report.cuda_started_s = time.monotonic()
        self._report.save(self._folder)

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except (AllocatorError, DeviceError, Unsupported) as error:
            self._refuse(str(error))

    def _refuse(self, reason: str) -> NoReturn:
        """Ends the process, since the job might catch an exception and go on."""
        print(f"alloclab: {reason}", file=sys.stderr)
        self._error = Unsupported(reason)
        if self._running_last_calls:
            raise self._error
        self._end_now()

    def _begin_report(self) -> None:
        self._report = ProcessReport(os.getpid(), _command())
        self._session.trace_path = self._report.trace_path(self._folder)
        self._report.save(self._folder)

    def _after_fork(self) -> None:
        """The child of a process that has started CUDA cannot use it, and has nothing to report."""
        if self._report.cuda_started_s is None and self._report.ended_s is None:
            self._begin_report()
        else:
            self._report.ended_s = time.monotonic()

    def _watch_for_the_end(self) -> None:
        atexit.register(gc.freeze)  # or Python's last collections take a second over torch's objects
        atexit.register(self._finish)  # Python first waits for the job's threads
        os.register_at_fork(after_in_child=self._after_fork)
        if threading.current_thread() is threading.main_thread():
            signal.signal(STOP_SIGNAL, self._stop)
        for name in ("_exit", "execv", "execve"):  # these end the program without its exit handlers
            setattr(os, name, self._after_finishing(getattr(os, name)))
        print_thread_error = threading.excepthook

        def thread_failed(failure: threading.ExceptHookArgs) -> None:
            print_thread_error(failure)
            if failure.exc_value and not isinstance(failure.exc_value, SystemExit):
                self._error = self._error or failure.exc_value

        threading.excepthook = thread_failed

    def _after_finishing(self, function: Any) -> Any:
        def finish_then_call(*args: Any) -> Any:
            self._finish()
            return function(*args)

        return finish_then_call

    def _stop(self, *_: object) -> None:
        if self._session.can_stop and self._report.ended_s is None:
            self._end_now()

    def _end_early(self) -> NoReturn:
        with contextlib.suppress(ValueError):  # only the main thread may
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # a data loader raises when its workers die
        kill_descendants(os.getpid())
        if self._session.result.get("world_size", 1) > 1:
            # The worker ends the job. Otherwise the launcher would go on, and real ranks would lose their peer.
            self._finish(cut_short=True)
            (self._folder / PROCESSES / ENOUGH_SEEN).touch()
            threading.Event().wait()
        self._end_now(code=0)

    def _end_now(self, code: int = 1) -> NoReturn:
        self._finish(cut_short=True)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):  # the job may have closed it, or be in the middle of a write
                stream.flush()
        _exit(code)

    def _finish(self, *, cut_short: bool = False) -> None:
        report, session = self._report, self._session
        if report.ended_s is not None:
            return
        report.ended_s = time.monotonic()
        if report.cuda_started_s is not None and session.allocator:
            session.report("script", 1)
        try:
            session.end_measuring()
        except RuntimeError:  # a dispatch mode cannot be left from inside an operator, or from another thread
            if not cut_short:
                traceback.print_exc()
        self._running_last_calls = True
        for call in self._hooks.at_end:
            with contextlib.suppress(Unsupported):  # a refusal, which is now this process's error
                call()
        self._running_last_calls = False
        if error := self._error or getattr(sys, "last_value", None):  # Python keeps an uncaught error there
            report.error = session.outcome_of(error)
            if comes_of_refusal(error) or type(error).__module__ == "builtins":
                report.ended_of_refusal = comes_of_refusal(error)
        if session.overlap:
            report.error, report.is_overlap = session.overlap, True
        if not (report.error and report.error["status"] == "oom"):
            session.doubt_caught_ooms()
        report.last_oom = None if session.went_on_after_oom else session.last_oom()
        if session.allocator:
            session.result.setdefault("outside_allocator_bytes", session.device.context_bytes)
            report.card = self._card(session.allocator)
        session.result["peak_host_bytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        report.result = session.result
        report.save(self._folder)

    def _card(self, allocator: Allocator) -> str:
        if self._session.gpu:  # all its indices are one card, and each rank is taken to have a card of its own
            return str(self._session.result.get("rank", 0))
        listed = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        return "".join(listed[allocator.card() :][:1]).strip() or str(allocator.card())
