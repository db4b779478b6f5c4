"""Records a trace of the running program, from any allocator."""

from __future__ import annotations

import ctypes
import gc
import inspect
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..allocators import Allocator
from ..allocators.caching import without_importing_inductor
from ..allocators.core import address_of, core
from ..devices.torch_names import current, patch
from .builder import Builder
from .format import EVENT, MOST_EVENTS, Frame, Kind, Trace, native
from .formats.snapshot import EventReader

_SITE_BYTES = 64 << 10  # smaller requests to a pluggable allocator get no stack
_DRAIN_SECONDS = 0.25  # of CPU time
_ALONE_SECONDS = 60
_BATCH = 1 << 16


class Stacks:
    """The caller's Python stack as a site."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def here(self) -> int:
        caller = sys._getframe().f_back
        frames = traceback.walk_stack(caller) if caller else ()
        stack: list[Frame] = [(each.f_code.co_filename, line or 0, each.f_code.co_name) for each, line in frames]
        return self._builder.site(stack)


class _WrapperEvents:
    def __init__(self, builder: Builder) -> None:
        self._builder, self._batch = builder, np.empty(_BATCH, EVENT)
        native().sites_start(ctypes.py_object(Stacks(builder).here))
        core().wrapper_trace(address_of(native().sites_find), _SITE_BYTES)

    def drain(self) -> None:
        while count := core().wrapper_take_events(self._batch.ctypes.data, _BATCH):
            self._builder.extend(self._batch[:count])

    def stop(self) -> None:
        core().wrapper_trace(None, 0)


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

    def __init__(self, builder: Builder, allocator: Allocator) -> None:
        memory = sys.modules["torch"].cuda.memory
        # A script's own calls to these are answered from the trace, by wrappers.
        self._record, self._snapshot = inspect.unwrap(memory._record_memory_history), inspect.unwrap(memory._snapshot)
        self._builder, self._allocator = builder, allocator
        self._options: dict[str, Any] = {"context": "alloc", "stacks": "python", "clear_history": True}
        if "skip_actions" in inspect.signature(self._record).parameters:
            self._options["skip_actions"] = ["free_requested"]
        self._record("all", **self._options)

    def drain(self) -> None:
        with _alone(), without_importing_inductor():
            events = self._snapshot()["device_traces"][self._allocator.card()]
            self._record("all", **self._options)
            EventReader(self._builder).read(events, releases_mean_empty_cache=False)
            del events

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


class Recorder:
    """Make it while nothing is live."""

    def __init__(self, allocator: Allocator, source: str, options: dict[str, Any]) -> None:
        self._allocator, self._builder = allocator, Builder()
        self._meta = {"source": source, "allocator": allocator.name, "allocator_options": options}
        self._phases: list[tuple[int, str]] = []
        self._lock, self._stopped = threading.Lock(), False
        self._events = (
            _TorchEvents(self._builder, allocator) if allocator.torch_keeps_books else _WrapperEvents(self._builder)
        )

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
            self._events.drain()
            if then is not None:
                self._builder.add(then)
            if len(self._builder) > MOST_EVENTS - 5_000_000:
                self._stop()
        finally:
            self._lock.release()

    def _stop(self) -> None:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        self._events.stop()
        self._stopped = True

    def mark(self, phase: str) -> None:
        self._drain()
        self._phases.append((len(self._builder), phase))

    def so_far(self) -> Trace:
        self._drain()
        room = self._allocator.room
        with self._lock:
            return self._builder.build(
                phases=list(self._phases), card_bytes=room.card_bytes, cap_bytes=room.cap_bytes, **self._meta
            )

    def finish(self) -> Trace | None:
        """None if the program made more events than a trace can hold."""
        trace = None if self._stopped else self.so_far()
        self._stop()
        return trace
