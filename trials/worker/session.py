"""The inside of a trial process: its device and allocator, its progress, and the result so far."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ...allocators import Allocator, AllocatorError, Stats
from ...allocators.cupy_bridge import check_cupy, share_with_cupy
from ...devices import DeviceError
from ...devices.units import format_bytes
from ...devices.virtual import VirtualGPU
from ...runtime import UnsupportedModel
from ...traces.diagnose import describe_request, overlap_in
from ...traces.format import Kind, Trace
from ...traces.formats.oom_message import diagnose_messages
from ...traces.kinds import label_blocks
from ...traces.oom_record import OomRecord, oom_record
from ...traces.record import Recorder
from ...traces.verdict import judge
from ..errors import Unsupported
from ..imports import import_transformers, without_collection
from ..records.files import PROGRESS, TRACE
from ..records.options import InferenceOptions
from ..records.result import Result, add_doubt, fields_of
from ..records.spec import TrialSpec
from .peak import describe_peak
from .supply_plan import supply_plan

_SMALL_CHUNK_TOKENS = 128  # a norm of so few tokens takes no longer than its launch
_STEPS = 128  # samples of memory a phase, at most


class Session:
    def __init__(self, spec: TrialSpec, folder: Path) -> None:
        self.spec, self.folder, self.device = spec, folder, spec.device
        self.result: Result = spec.first_fields()
        self.allocator: Allocator | None = None
        self.gpu: VirtualGPU | None = None
        self.recorder: Any = None
        self.outcome: Result = {"status": "ok"}  # unless the workload raises
        self.overlap: Result | None = None  # the outcome, whatever else happened, if the trace shows one
        self.trace_path = folder / TRACE
        self.trace: Trace | None = None
        self._progress = (folder / PROGRESS).open("a", buffering=1)  # a script's processes share it
        self._phase, self._step, self._measuring, self._ending = "start", 0, False, False
        self._modes = ExitStack()
        # Blocks whose kind is known, as address -> index in KINDS: at the start of a phase, and at the job's end.
        self._kinds_at: dict[str, dict[int, int]] = {}
        self.kinds_at_the_end: Callable[[], dict[int, int]] = dict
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
            if self.spec.shares_with_cupy:
                check_cupy(allocator, self.device)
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
        allocator.start(self.device, self.spec.budget_bytes or self.device.total_bytes)
        return allocator

    def limit_threads(self) -> None:
        import torch

        torch.set_num_threads(self.spec.threads or torch.get_num_threads())
        self.result["threads"] = torch.get_num_threads()

    def load_virtual_gpu(self) -> None:
        """If that is the device. It must come before torch is imported."""
        if self.device.kind == "virtual":
            self.gpu = VirtualGPU(self.device, real_numbers=self.spec.real_numbers)

    def follow_values(self, *, foreign_code: bool) -> None:
        """From here on the virtual GPU's tensors get the values that the job needs."""
        if self.gpu and self.spec.real_numbers:
            from ...probe.values.real_numbers import RealNumbers

            self._modes.enter_context(RealNumbers())
        if self.gpu and foreign_code:
            from ...probe.doubts.inexact import watching

            self._modes.enter_context(
                watching(
                    self.gpu,
                    self.result,
                    shapes_only=not self.spec.real_numbers,
                    left_alone=getattr(self.spec.options, "other_side_but", None),
                    live_bytes=lambda: self.allocator.stats().live_bytes if self.allocator else 0,
                    peak_bytes=lambda: self.allocator.stats().peak_live_bytes if self.allocator else 0,
                )
            )

    def begin_measuring(self, allocator: Allocator | None) -> None:
        """`allocator` has started and holds nothing yet. On the CPU there is none."""
        if allocator:
            self.allocator, self._allocations_before = allocator, allocator.stats().allocations or 0
            self.result.update({"allocator": allocator.name, "allocator_source": allocator.source(self.device)})
            if self.spec.shares_with_cupy:
                share_with_cupy(allocator)
        is_plug_in = allocator and not type(allocator).__module__.startswith("alloclab.")
        if self.spec.trace or is_plug_in:  # whose addresses are always checked
            self._start_recording()
        self._measuring = True

    @property
    def can_stop(self) -> bool:
        """Whether a signal's handler may call `end_measuring` now."""
        return not self._ending and not (isinstance(self.recorder, Recorder) and self.recorder.busy)

    def end_measuring(self) -> None:
        self._ending = True
        try:
            if self._measuring:
                self._measuring = False
                self._record_totals()
            self._modes.close()
        finally:
            self._ending = False

    def _start_recording(self) -> None:
        if self.allocator and not self.allocator.records_events:
            self.result["notes"].append(f"{self.allocator.name} records no trace, and its cap bounds live bytes only")
        elif self.allocator:
            source = f"workload={self.spec.workload} on {self.device.label}"
            options = self.result.get("allocator_options", self.spec.allocator.options)
            self.recorder = Recorder(self.allocator, source, options)
        else:
            from ...traces.record_cpu import CpuRecorder

            self.recorder = CpuRecorder()

    def _save_trace(self) -> None:
        trace = self.trace = self.recorder.finish()
        self.recorder = None
        if trace is None:
            self.result["notes"].append("no trace was kept: the program made more events than one can hold")
            return
        # A trace of PyTorch's own history can lack a free that another thread made.
        if self.allocator and not trace.notes and (overlap := overlap_in(trace)):
            self.trace, self.overlap = None, Result(status="failed", reason=overlap)
            return
        if self.allocator and (lost := self.result["allocations"] - len(trace.where(Kind.ALLOC))) > 0:
            trace.notes.append(f"the trace lacks {lost} allocations that other threads made")
        self.result["notes"] += trace.notes
        self.result.setdefault("peak_live_bytes", trace.peak_live_bytes)
        for start, phase in trace.phases:
            if phase in self._kinds_at:
                label_blocks(trace, start, self._kinds_at[phase])
        label_blocks(trace, len(trace), self.kinds_at_the_end())
        describe_peak(trace, self.result, generates=self.spec.generation is not None)
        if self.spec.trace:
            trace.save(self.trace_path)

    def _record_totals(self) -> None:
        if self.allocator:
            stats = self.allocator.stats()
            self.result["cap_bytes"] = self.allocator.room.cap_bytes
            self.result["peak_live_bytes"] = stats.peak_live_bytes
            self.result["peak_reserved_bytes"] = stats.peak_reserved_bytes
            if stats.allocations is not None:
                self.result["allocations"] = stats.allocations - self._allocations_before
            self.result.update(fields_of(self.allocator.details()))
        if self.gpu:
            self.result["launches"] = self.gpu.counters.launches
        if self.recorder:
            self._save_trace()

    def begin_phase(self, phase: str, kinds: dict[int, int]) -> None:
        self._kinds_at[phase] = kinds
        self.report(phase)

    def report(self, phase: str, share: float = 0, stats: Stats | None = None) -> None:
        """Says how far the trial is, and samples its memory."""
        if self.recorder and phase != self._phase:
            self.recorder.mark(phase)
        if self.gpu and phase != self._phase:
            self._count_phase(self.gpu, phase)
        self._phase, self._step = phase, int(share * _STEPS)
        sample: dict[str, Any] = {"phase": phase, "share": round(share, 4), "time_s": time.time()}
        if self.allocator and self._measuring:
            stats = self.allocator.stats()
        if stats:
            sample |= {key: getattr(stats, key) for key in ("live_bytes", "peak_live_bytes", "reserved_bytes")}
        self._progress.write(json.dumps(sample) + "\n")

    def _count_phase(self, gpu: VirtualGPU, beginning: str) -> None:
        if beginning == "prefill":
            self._launches_before = gpu.counters.launches
            if self.device.half_tflops:
                from ...probe.timing.timeline import Timeline

                options = self.spec.options
                small = isinstance(options, InferenceOptions) and options.settings.chunk <= _SMALL_CHUNK_TOKENS
                self._timeline = Timeline(gpu, small_norms=small)
        elif self._phase == "prefill":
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

    def advance(self, phase: str, share: float) -> None:
        """`report`, cheap enough to call for every chunk."""
        if self._measuring and int(share * _STEPS) > self._step:
            self.report(phase, share)

    def synchronize(self) -> None:
        if self.allocator:
            sys.modules["torch"].cuda.synchronize()

    def outcome_of(self, error: BaseException) -> Result:
        """The status and reason of a job that ended in this error."""
        if isinstance(error, DeviceError | Unsupported | UnsupportedModel):
            return {"status": "unsupported", "reason": str(error)}
        if oom := self.describe_oom(error):
            return {"status": "oom", "reason": str(error).partition("\n")[0], "oom": oom}
        return {"status": "failed", "reason": f"{type(error).__name__}: {error}"[:2000]}

    def describe_oom(self, error: BaseException) -> OomRecord | None:
        """The result's `oom` field, if this error is the device running out of memory or came of that."""
        cause: BaseException | None = error
        while cause and type(cause).__name__ != "OutOfMemoryError":  # torch's or CuPy's
            cause = cause.__cause__ or cause.__context__
        if not (cause and self.allocator):
            return None
        from_message = {"verdict": "unknown", "phase": self._phase} | next(iter(diagnose_messages(str(cause))), {})
        return self.last_oom() or oom_record(from_message)

    def last_oom(self) -> OomRecord | None:
        """The latest request that failed, as a result's `oom` field."""
        if not self.allocator or not (oom := self.allocator.last_oom()):
            return None
        room = self.allocator.room
        if self.trace is not None and len(ooms := self.trace.where(Kind.OOM)):
            return oom_record(vars(oom) | describe_request(self.trace, int(ooms[-1]), room.card_bytes, room.cap_bytes))
        return oom_record(vars(oom)) | OomRecord(
            card_bytes=room.card_bytes,
            cap_bytes=room.cap_bytes,
            verdict=judge(oom.requested_bytes, oom.live_bytes, room.card_bytes, room.cap_bytes),
            phase=self._phase,
        )

    @property
    def went_on_after_oom(self) -> bool:
        """Whether memory was allocated after the last request that failed, as far as the trace shows."""
        if self.trace is None or not len(ooms := self.trace.where(Kind.OOM)):
            return False
        return bool((self.trace.where(Kind.ALLOC) > ooms[-1]).any())

    def doubt_caught_ooms(self) -> None:
        """For a job that ran to its end: it may have skipped the work that did not fit."""
        if oom := self.last_oom():
            where = f" at {oom['requested_at']}" if "requested_at" in oom else ""
            count = 1 if self.trace is None else len(self.trace.where(Kind.OOM))
            others = f", as did {count - 1} before it" if count > 1 else ""
            add_doubt(
                self.result,
                "caught_oom",
                f"a request for {format_bytes(oom['requested_bytes'])}{where} ran out of memory{others}, "
                f"and the job caught the error and went on",
            )
