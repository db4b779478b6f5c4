"""The inside of a stage's process: a measurement of one of our own workloads, and the result so far."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...allocators import Allocator, AllocatorError, Stats
from ...devices.virtual import VirtualGPU
from ...probe.measurement import Measurement, failure_of
from ...runtime import UnsupportedModel
from ..analysis.reading import Reading
from ..errors import Unsupported
from ..imports import import_transformers, without_collection
from ..records.files import TRACE
from ..records.options import InferenceOptions
from ..records.result import Result
from ..records.spec import TrialSpec
from .supply_plan import supply_plan

_SMALL_CHUNK_TOKENS = 128  # a norm of so few tokens takes no longer than its launch


class Session(Measurement):
    def __init__(self, spec: TrialSpec, folder: Path) -> None:
        super().__init__(spec.probe_settings(), folder)
        self.spec = spec
        self.result: Result = spec.first_fields()
        self.outcome: Result = {"status": "ok"}  # unless the workload raises
        self.reading = Reading(self.capture, None, spec, self.result)  # made again when measuring ends
        self._launches_before = 0
        self._timeline: Any = None

    @contextmanager
    def measuring(self, *, foreign_code: bool = False) -> Iterator[None]:
        """Starts the device and the allocator, so torch must not be imported before. Memory is reported for the
        work inside, however it ends. `foreign_code` is for programs that may steer by the values of tensors."""
        with without_collection():
            allocator = self._start()
            if self.spec.generation:
                import_transformers()
        self.begin_measuring(allocator)
        self.follow_values(foreign_code=foreign_code)
        try:
            yield
        finally:
            self.end_measuring()

    def check(self, allocator: Allocator) -> None:
        try:
            allocator.check(self.device)
        except AllocatorError as error:
            raise Unsupported(str(error)) from error

    def _start(self) -> Allocator | None:
        if self.device.kind == "cpu":
            self.limit_threads()
            return None
        allocator = self.spec.allocator.create()
        self.check(allocator)
        self.report("plan")
        self.result.update(supply_plan(allocator, self.spec, self.folder))
        self.load_virtual_gpu()
        allocator.start(self.device, self.settings.budget_bytes)
        return allocator

    def _conclude(self) -> None:
        self.reading = Reading(self.capture, self.recording, self.spec, self.result)
        self.reading.save_trace(self.folder / TRACE)

    def report(self, phase: str, share: float = 0, stats: Stats | None = None) -> None:
        if self.gpu and phase != self.capture.phase:
            self._count_phase(self.gpu, phase)
        super().report(phase, share, stats)

    def _count_phase(self, gpu: VirtualGPU, beginning: str) -> None:
        if beginning == "prefill":
            self._launches_before = gpu.counters.launches
            if self.device.half_tflops:
                from ...probe.timing.timeline import Timeline

                options = self.spec.options
                small = isinstance(options, InferenceOptions) and options.settings.chunk <= _SMALL_CHUNK_TOKENS
                self._timeline = Timeline(gpu, small_norms=small)
        elif self.capture.phase == "prefill":
            self.result["prefill_launches"] = gpu.counters.launches - self._launches_before
            if self._timeline:
                self.result["est_prefill_s"] = self._timeline.seconds()

    def decoded(self, tokens: int) -> None:
        """Ends the decode phase. The first of the tokens came from the prefill."""
        self.report("decode", 1)
        self.result["new_tokens"] = tokens
        if self._timeline and tokens > 1:
            self.result["est_decode_s_per_token"] = (self._timeline.seconds() - self.result["est_prefill_s"]) / (
                tokens - 1
            )

    def synchronize(self) -> None:
        if self.allocator:
            sys.modules["torch"].cuda.synchronize()

    def outcome_of(self, error: BaseException) -> Result:
        """The status and reason of a workload that ended in this error."""
        if isinstance(error, Unsupported | UnsupportedModel):
            return {"status": "unsupported", "reason": str(error)}
        self.note_last_oom()  # a timed pass comes after measuring
        return self.reading.outcome_of(failure_of(error))
