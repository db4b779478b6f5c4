"""Records a trace of the running program, from any allocator."""

from __future__ import annotations

import ctypes
import gc
import inspect
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ...allocators import Allocator
from ...allocators.caching import without_importing_inductor
from ...allocators.core import address_of, choosing, core
from ...devices.patching import patch
from ...devices.torch_names import current
from ...traces.events import EVENT_BYTES, MOST_EVENTS, POOL_FRAME, EventLog, Frame, Kind
from ...traces.torch_history import EventReader, with_pool_ids
from ..capture import Recording
from ..untraced import untraced
from .log import MarkedLog

_SITE_BYTES = 64 << 10  # smaller requests to a pluggable allocator get no stack
_DRAIN_SECONDS = 0.25  # of CPU time
_ALONE_SECONDS = 60
_BATCH = 1 << 16


class Stacks:
    """The caller's Python stack as a site."""

    def __init__(self, log: EventLog) -> None:
        self._log = log

    def here(self) -> int:
        caller = sys._getframe().f_back
        frames = traceback.walk_stack(caller) if caller else ()
        stack: list[Frame] = [(each.f_code.co_filename, line or 0, each.f_code.co_name) for each, line in frames]
        return self._log.site(stack)


class _WrapperEvents:
    def __init__(self, logs: Mapping[int, EventLog], allocator: Allocator) -> None:
        self._logs, self._allocator = logs, allocator
        self._batch = ctypes.create_string_buffer(_BATCH * EVENT_BYTES)
        core().sites_start(Stacks(logs[0]).here)
        core().wrapper_trace(address_of(core().sites_find), _SITE_BYTES, logs[0].site([POOL_FRAME]))

    def drain(self) -> None:
        for card in (each.card() for each in self._allocator.cards() if each.is_serving):
            with choosing(card) as native:
                while count := native.wrapper_take_events(self._batch, _BATCH):
                    self._logs[card].extend(memoryview(self._batch)[: count * EVENT_BYTES])

    def stop(self) -> None:
        core().wrapper_trace(None, 0, 0)


@contextmanager
def _alone() -> Iterator[None]:
    """Holds off the cycle collector and other threads. What they freed between a snapshot and the clearing of the
    history would be lost, and the snapshot's many objects would set the collector off when the program would not."""
    collecting, interval = gc.isenabled(), sys.getswitchinterval()
    gc.disable()
    sys.setswitchinterval(_ALONE_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)
        if collecting:
            gc.enable()


class _TorchEvents:
    """PyTorch's own history, which takes kilobytes an allocation and so is emptied as it goes."""

    def __init__(self, logs: Mapping[int, EventLog], allocator: Allocator) -> None:
        memory = sys.modules["torch"].cuda.memory
        # A script's own calls to these are answered from the trace, by wrappers.
        self._record, self._snapshot = inspect.unwrap(memory._record_memory_history), inspect.unwrap(memory._snapshot)
        self._logs, self._allocator = logs, allocator
        self._options: dict[str, Any] = {"context": "alloc", "stacks": "python"}
        in_newer_releases = {"clear_history": True, "skip_actions": ["free_requested"]}
        known = inspect.signature(self._record).parameters
        self._options |= {name: value for name, value in in_newer_releases.items() if name in known}
        self._record("all", **self._options)

    def drain(self) -> None:
        with _alone(), without_importing_inductor():
            snapshot = self._snapshot()
            if "clear_history" not in self._options:
                self._record(None)
            self._record("all", **self._options)
            self._read(snapshot)
            del snapshot

    def _read(self, snapshot: dict[str, Any]) -> None:
        for card in (each.card() for each in self._allocator.cards()):  # which also caps a real card that is new
            events = with_pool_ids(snapshot["device_traces"][card], snapshot["segments"])
            EventReader(self._logs[card]).read(events, releases_mean_empty_cache=False)

    def stop(self) -> None:
        self._record(None)


_recording: list[Recorder] = []


def listen_for_drains() -> None:
    """Lets a recorder empty its events as it goes. Only the main thread can ask for that, so call this there
    if the recorder may be made on another."""

    def drain(*_: object) -> None:
        for recorder in _recording:
            recorder._drain()

    # A signal's handler runs on the main thread between operators, when autograd's threads are at rest too.
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGVTALRM, drain)
        signal.siginterrupt(signal.SIGVTALRM, False)


class Recorder(MarkedLog):
    """Make it while nothing is live."""

    def __init__(self, allocator: Allocator) -> None:
        super().__init__()
        self._lock, self._stopped = threading.Lock(), False
        self._events = (_TorchEvents if allocator.torch_keeps_books else _WrapperEvents)(self._logs, allocator)

        self._empty_cache = current("torch._C:_cuda_emptyCache")
        patch("torch._C:_cuda_emptyCache", self._note_empty_cache)
        patch("torch._C:_accelerator_emptyCache", self._note_empty_cache)
        _recording[:] = [self]
        listen_for_drains()
        if callable(signal.getsignal(signal.SIGVTALRM)):
            signal.setitimer(signal.ITIMER_VIRTUAL, _DRAIN_SECONDS, _DRAIN_SECONDS)

    @property
    def busy(self) -> bool:
        """Whether events are being moved right now, so that a signal's handler must not ask for the trace."""
        return self._lock.locked()

    def _note_empty_cache(self) -> None:
        self._drain(Kind.EMPTY_CACHE)
        self._empty_cache()

    def _drain(self, then: Kind | None = None) -> None:
        if self._stopped or not self._lock.acquire(blocking=False):
            return
        try:
            untraced(self._events.drain)
            if then is not None:
                for log in self._logs.values():
                    log.add(then)
            if max(map(len, self._logs.values())) > MOST_EVENTS - 5_000_000:
                self._stop()
        finally:
            self._lock.release()

    def _stop(self) -> None:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        self._events.stop()
        self._stopped = True

    def so_far(self, card: int) -> Recording:
        self._drain()
        return self._recording(card)

    def finish(self, card: int = 0) -> Recording | None:
        """None if the program made more events than a trace can hold."""
        recording = None if self._stopped else self.so_far(card)
        self._stop()
        return recording
