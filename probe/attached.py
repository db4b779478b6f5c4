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

from ..allocators import Allocator, AllocatorError, load_backend
from ..allocators.cupy_bridge import check_cupy
from ..devices import DeviceError
from ..devices.on_import import on_failure
from ..devices.patching import LibraryLacks, Original, wrap
from ..devices.torch_build import torch_build
from ..devices.torch_names import MEASURING, require
from ..devices.virtual import MOST_CARDS, visible_cards
from .capture import ENOUGH_SEEN, PROCESSES, Refusal
from .hooks import Hooks
from .measurement import Measurement, failure_of
from .neighbours import Neighbours
from .patches.own_settings import AllocatorSettings
from .processes import STOP_SIGNAL, kill_descendants
from .recording.gpu import listen_for_drains
from .settings import Settings
from .sigterm import report_before_sigterm

_exit = os._exit
_LONGEST_COMMAND = 120
_LIBRARIES = ("transformers", "diffusers", "accelerate", "deepspeed", "triton")  # whose versions change the memory


def _command() -> str:
    """Up to its first flag, whose value may be a secret."""
    first, *others = sys.orig_argv[1:] or [""]
    plain = [] if first == "-c" else itertools.takewhile(re.compile(r"\w[\w./-]*|/[\w./-]+").fullmatch, others)
    return shlex.join([first, *plain])[:_LONGEST_COMMAND]


def _create_allocator(settings: Settings) -> Allocator:
    allocator = load_backend(settings.backend, settings.plug_in_folder)(**settings.allocator_options)
    allocator.check(settings.device)
    if settings.cupy:
        check_cupy(allocator, settings.device)
    return allocator


def _versions() -> dict[str, str]:
    torch, cuda = torch_build()
    found = {"python": sys.version.split()[0], "torch": torch, "cuda": cuda}
    found |= {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    return {name: version for name, version in found.items() if isinstance(version, str)}


class AttachedProcess:
    """Made just before torch is imported. CUDA starts when the job starts it, as it would on a card."""

    def __init__(self, folder: str) -> None:
        self._folder, settings = Path(folder), Settings.load(Path(folder, PROCESSES))
        sys.modules["alloclab"].__path__.append(settings.native_folder)
        self._measurement = Measurement(settings, self._folder)
        self._capture = self._measurement.capture
        self._error: BaseException | None = None
        self._is_finishing = self._running_last_calls = False
        self._hooks = Hooks(self._measurement, self._refuse, self._end_early, self._fail)
        self._begin_capture()
        self._settings = None
        if settings.device.kind != "cpu":
            with self._refusing():
                self._settings = AllocatorSettings(_create_allocator(settings), self._hooks)
                self._load_virtual_gpu()
        self._watch_for_the_end()
        on_failure.append(self._could_not_adapt)

    def _load_virtual_gpu(self) -> None:
        """The machine has as many cards as the job's own CUDA_VISIBLE_DEVICES lists."""
        listed = os.environ.get("CUDA_VISIBLE_DEVICES", "").strip(", ")
        self._measurement.load_virtual_gpu()
        if self._measurement.gpu and listed and not self._hooks.settings.real_numbers:
            is_plain = all(each.isdigit() and int(each) < MOST_CARDS for each in listed.split(","))
            os.environ["CUDA_VISIBLE_DEVICES"] = listed if is_plain else visible_cards(len(listed.split(",")))

    def torch_is_imported(self) -> None:
        with self._refusing():
            if self._settings is None:
                self._measurement.limit_threads()
                self._begin_measuring(None)
            else:
                self._wait_for_cuda(self._settings)
            self._adapt_the_job()

    def _wait_for_cuda(self, settings: AllocatorSettings) -> None:
        import torch

        from .patches.own_history import answer_snapshot_calls

        listen_for_drains()
        require(MEASURING)

        @wrap("torch._C:_cuda_init")
        def prepare_then_start(start_cuda: Original) -> None:
            with self._refusing():
                settings.prepare()
            start_cuda()

        torch.cuda._lazy_call(self._cuda_has_started)
        settings.watch_torch()
        answer_snapshot_calls(self._measurement)
        self._measurement.follow_values(foreign_code=True)

    def _adapt_the_job(self) -> None:
        from . import compiling, ranks, training, weights, whole_job
        from .integrations import INTEGRATIONS
        from .integrations.parts import Parts
        from .levers import apply_levers
        from .training.phases import Phases
        from .training.steps import StepCounter

        hooks = self._hooks
        for part in (compiling, ranks, weights):
            part.install(hooks)
        counter = StepCounter(hooks)
        training.install(hooks, counter)
        levers = apply_levers(hooks)
        phases = Phases(hooks, counter)
        whole_job.install(hooks, counter, phases)  # after those, since it may end the process after a step
        for integration in INTEGRATIONS:
            if not integration.is_a_guard:
                integration.install(Parts(hooks, counter, phases, levers))

    def _cuda_has_started(self) -> None:
        import torch
        from torch.utils._python_dispatch import _disable_current_modes

        assert self._settings
        ours = gpu.making_no_context() if (gpu := self._measurement.gpu) else contextlib.nullcontext()
        # The job may be inside modes of its own, which must not see the tensor that proves the allocator.
        with self._refusing(), ours, _disable_current_modes(), torch._C.DisableTorchFunction():
            self._begin_measuring(self._settings.open())

    def _begin_measuring(self, allocator: Allocator | None) -> None:
        self._measurement.begin_measuring(allocator)
        Neighbours(self._measurement).make_room()
        self._measurement.report("script")
        self._capture.cuda_started_s = time.monotonic()
        self._capture.save(self._folder)

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except LibraryLacks as error:
            self._refuse("library_lacks", library=error.library, name=error.name)
        except (AllocatorError, DeviceError) as error:
            self._refuse("cannot_run", reason=str(error))

    def _could_not_adapt(self, module: str, error: Exception) -> NoReturn:
        traceback.print_exception(error)
        with self._refusing():
            if isinstance(error, DeviceError):
                raise error
            raise DeviceError(f"alloclab could not adapt {module}: {error!r}. The trial's log has the traceback")

    def _refuse(self, code: str, **data: Any) -> NoReturn:
        """Ends the process, since the job might catch an exception and go on."""
        self._fail(Refusal(code, **data))

    def _fail(self, error: BaseException) -> NoReturn:
        self._error = error
        if self._running_last_calls:
            raise error
        self._end_now()

    def _begin_capture(self) -> None:
        self._capture.pid, self._capture.command = os.getpid(), _command()
        self._capture.save(self._folder)

    def _after_fork(self) -> None:
        """The child of a process that has started CUDA cannot use it, and has nothing to report."""
        if self._capture.cuda_started_s is None and self._capture.ended_s is None:
            self._begin_capture()
        else:
            self._capture.ended_s = time.monotonic()

    def _watch_for_the_end(self) -> None:
        atexit.register(gc.freeze)  # or Python's last collections take a second over torch's objects
        atexit.register(self._finish)  # Python first waits for the job's threads
        os.register_at_fork(after_in_child=self._after_fork)
        if threading.current_thread() is threading.main_thread():
            signal.signal(STOP_SIGNAL, self._stop)
            report_before_sigterm(self._report_at_sigterm, lambda: self._capture.ended_s is None)

        @wrap("os:_exit", "os:execv", "os:execve")  # these end the program without its exit handlers
        def finish_then_end(end: Original, *args: Any) -> None:
            self._finish()
            end(*args)

        @wrap("threading:excepthook")
        def thread_failed(print_error: Original, failure: threading.ExceptHookArgs) -> None:
            print_error(failure)
            if failure.exc_value and not isinstance(failure.exc_value, SystemExit):
                self._error = self._error or failure.exc_value

    def _report_at_sigterm(self) -> bool:
        if self._is_finishing or not self._measurement.can_stop:
            return False
        if self._capture.cuda_started_s is not None and self._capture.ended_s is None:
            self._capture.was_stopped = self._capture.was_terminated = True
            self._finish()
        return True

    def _stop(self, *_: object) -> None:
        if self._measurement.can_stop and self._capture.ended_s is None:
            self._end_now()

    def _end_early(self, code: str, **data: Any) -> NoReturn:
        self._capture.found(code, **data)
        self._capture.was_stopped = True
        with contextlib.suppress(ValueError):  # only the main thread may
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # a data loader raises when its workers die
        kill_descendants(os.getpid())
        if self._capture.figures.get("world_size", 1) > 1:
            # The worker ends the job. Otherwise the launcher would go on, and real ranks would lose their peer.
            self._finish()
            (self._folder / PROCESSES / ENOUGH_SEEN).touch()
            threading.Event().wait()
        self._end_now(code=0)

    def _end_now(self, code: int = 1) -> NoReturn:
        self._capture.was_stopped = True
        self._finish()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):  # the job may have closed it, or be in the middle of a write
                stream.flush()
        _exit(code)

    def _finish(self) -> None:
        capture, measurement = self._capture, self._measurement
        if capture.ended_s is not None:
            return
        self._is_finishing, capture.ended_s = True, time.monotonic()
        measurement.stop_following()
        if capture.cuda_started_s is not None and measurement.allocator:
            measurement.report(capture.phase, 1)
        measurement.end_measuring()
        if error := self._error or getattr(sys, "last_value", None):  # Python keeps an uncaught error there
            capture.failure = failure_of(error)
        self._running_last_calls = True
        for call in self._hooks.at_end:
            with contextlib.suppress(Refusal):  # which is now this process's error
                call()
        self._running_last_calls = False
        if isinstance(self._error, Refusal):
            capture.failure = failure_of(self._error)
        peak_host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        capture.figures.update(peak_host_bytes=peak_host_bytes, versions=_versions(), environment=sys.prefix)
        if measurement.recording:
            with capture.recording_path(self._folder).open("wb") as file:
                measurement.recording.write(file)
        capture.save(self._folder)
        self._is_finishing = False
