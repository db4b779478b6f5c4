"""The inside of a worker: a measurement of one of our own workloads, and its figures and findings so far."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...allocators import Allocator, AllocatorError, Stats
from ...devices.virtual import VirtualGPU
from ...probe.measurement import Measurement, failure_of
from ...runtime import UnsupportedModel
from ..analysis.reading import Reading
from ..errors import Unsupported
from ..findings.base import Finding
from ..imports import import_transformers, without_collection
from ..records.files import TRACE
from ..records.spec import TrialSpec
from ..run import FINISHED, Ending, How, Run
from .supply_plan import supply_plan


class Session(Measurement):
    def __init__(self, spec: TrialSpec, folder: Path) -> None:
        super().__init__(spec.probe_settings(), folder)
        self.spec = spec
        self.figures = spec.first_figures()
        self.findings: list[Finding] = []
        self.small_norms = False  # each takes no longer than its launch
        self._reading = Reading(self.capture, None, spec)  # made again when measuring ends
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
        self.figures.update(supply_plan(allocator, self.spec, self.folder))
        self.load_virtual_gpu()
        allocator.start(self.device, self.settings.budget_bytes)
        return allocator

    def _conclude(self) -> None:
        self._reading = Reading(self.capture, self.recording, self.spec)
        self.figures.update(self._reading.figures)
        self._reading.save_trace(self.folder / TRACE)

    def report(self, phase: str, share: float = 0, stats: Stats | None = None) -> None:
        if self.gpu and phase != self.capture.phase:
            self._count_phase(self.gpu, phase)
        super().report(phase, share, stats)

    def _count_phase(self, gpu: VirtualGPU, beginning: str) -> None:
        if beginning == "prefill":
            self._launches_before = gpu.counters.launches
            self.start_clock()
        elif self.capture.phase == "prefill":
            self.figures["prefill_launches"] = gpu.counters.launches - self._launches_before
            self._launches_before = gpu.counters.launches
            if self._timeline:
                self.figures["est_prefill_s"] = self._timeline.seconds()

    def start_clock(self) -> None:
        """From 0. A graph is timed as it is captured, so the clock must have been started once by then."""
        if self._timeline:
            self._timeline.restart()
        elif self.gpu and self.device.half_tflops:
            from ...probe.timing.timeline import Timeline

            self._timeline = Timeline(self.gpu, small_norms=self.small_norms)

    def seconds(self) -> float:
        """On the virtual GPU's clock."""
        return self._timeline.seconds() if self._timeline else 0

    def decoded(self, tokens: int, leapt_s: float = 0) -> None:
        """Ends the decode phase. The first of the tokens came from the prefill."""
        self.report("decode", 1)
        self.figures["new_tokens"] = tokens
        if self.gpu and tokens > 1 and not leapt_s:
            self.figures["decode_launches"] = round((self.gpu.counters.launches - self._launches_before) / (tokens - 1))
        if self._timeline and tokens > 1:
            decode_s = self.seconds() + leapt_s - self.figures["est_prefill_s"]
            self.figures["est_decode_s_per_token"] = decode_s / (tokens - 1)

    def synchronize(self) -> None:
        if self.allocator:
            sys.modules["torch"].cuda.synchronize()

    def ending_of(self, error: BaseException) -> Ending:
        if isinstance(error, Unsupported | UnsupportedModel):
            return Ending(How.REFUSED, str(error))
        self.note_last_oom()  # a timed pass comes after measuring
        return self._reading.ending_of(failure_of(error))

    def run(self, ending: Ending = FINISHED) -> Run:
        """All that is known now."""
        run = self._reading.run(ending)
        return replace(run, figures=self.figures, findings=(*self.findings, *run.findings))
