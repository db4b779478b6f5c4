"""One process's part of a result, from its capture."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from ...devices.units import format_bytes
from ...probe.capture import Capture, Failure, Recording
from ...traces.builder import Builder
from ...traces.diagnose import describe_request, overlap_in
from ...traces.format import Kind, Trace
from ...traces.formats.oom_message import diagnose_messages
from ...traces.kinds import label_blocks
from ...traces.oom_record import OomRecord, oom_record
from ...traces.verdict import judge
from ..records.result import Result, add_doubt, fields_of
from ..records.spec import TrialSpec
from .peak import describe_peak, report_growth
from .weighing import add_findings
from .wording import REFUSALS, worded

_LIBRARY_STATUS = re.compile(
    r"CU(BLAS|DNN|SOLVER|SPARSE|RAND)_STATUS_|CUFFT_[A-Z]|when calling `cu(sparse|solver|blas)"
)


def trace_of(recording: Recording, **meta: Any) -> Trace:
    """`meta` are fields of Trace."""
    builder = Builder()
    builder.events, builder.gaps = bytearray(recording.events), recording.gaps
    builder.sites = [[(file, line, name) for file, line, name in site] for site in recording.sites]
    builder.start_blocks = dict(recording.start_blocks)
    return builder.build(phases=[(start, name) for start, name in recording.phases], **meta)


class Reading:
    """Making one adds the capture's figures and findings to the result."""

    def __init__(self, capture: Capture, recording: Recording | None, spec: TrialSpec, result: Result) -> None:
        self._capture, self._spec, self._result = capture, spec, result
        self.trace: Trace | None = None
        self.overlap: Result | None = None  # the outcome, whatever else happened, if the trace shows one
        result.update(fields_of(capture.figures))
        if "cap_bytes" in result:
            result["outside_allocator_bytes"] = spec.device.context_bytes
        if recording:
            self._read_trace(recording)
        add_findings(capture, result)
        if self.trace is not None:
            report_growth(self.trace, result, was_stopped=capture.was_stopped, shortened_at=result.get("shortened_at"))

    def _read_trace(self, recording: Recording) -> None:
        spec, result, has_allocator = self._spec, self._result, "cap_bytes" in self._result
        meta: dict[str, Any] = {"source": "a run on the CPU"}
        if has_allocator:
            meta = {
                "source": f"workload={spec.workload} on {spec.device.label}",
                "allocator": result["allocator"],
                "allocator_options": result.get("allocator_options", spec.allocator.options),
                "card_bytes": self._capture.card_bytes,
                "cap_bytes": result["cap_bytes"],
                "fallbacks": [(size, least) for size, least in self._capture.fallbacks],
            }
        trace = trace_of(recording, **meta)
        # A trace of PyTorch's own history can lack a free that another thread made.
        if has_allocator and not trace.notes and (overlap := overlap_in(trace)):
            self.overlap = Result(status="failed", reason=overlap)
            return
        if has_allocator and (lost := result["allocations"] - len(trace.where(Kind.ALLOC))) > 0:
            trace.notes.append(f"the trace lacks {lost} allocations that other threads made")
        result["notes"] += trace.notes
        result.setdefault("peak_live_bytes", trace.peak_live_bytes)
        if trace.least_peak_bytes < trace.peak_live_bytes:
            result["least_peak_bytes"] = trace.least_peak_bytes
        for event, kinds in recording.labels:
            label_blocks(trace, trace.start_events + event, dict(kinds))
        describe_peak(trace, result, generates=spec.generation is not None)
        self.trace = trace

    def save_trace(self, path: Path) -> None:
        if self.trace is not None and self._spec.trace:
            self.trace.save(path)

    def outcome_of(self, failure: Failure) -> Result:
        """The status and reason of a job that ended in this error."""
        if failure.refusal:
            return {"status": "unsupported", "reason": worded(REFUSALS[failure.refusal["code"]], failure.refusal)}
        if failure.oom_text is not None and "cap_bytes" in self._result:
            unknown = {"verdict": "unknown", "phase": self._capture.phase}
            oom = self.last_oom() or oom_record(unknown | next(iter(diagnose_messages(failure.oom_text)), {}))
            return {"status": "oom", "reason": failure.text.partition("\n")[0], "oom": oom}
        if self._is_the_virtual_gpus(failure):
            error = failure.text.strip().partition("\n")[0][:300]
            reason = (
                f"this is a gap in alloclab's virtual GPU, and no fault of the job's. trial.log names the call: {error}"
            )
            return {"status": "unsupported", "reason": reason}
        return {"status": "failed", "reason": f"{failure.kind}: {failure.text}"[:2000]}

    def _is_the_virtual_gpus(self, failure: Failure) -> bool:
        """It gives errors of its own only where a card would, as for a launch that is too large."""
        met_unknown_call = self._capture.has_found("unknown_calls") and "cuda" in failure.text.lower()
        is_ours = met_unknown_call or _LIBRARY_STATUS.search(failure.text) is not None
        return self._spec.device.kind == "virtual" and is_ours

    def last_oom(self) -> OomRecord | None:
        """The latest request that failed, as a result's `oom` field."""
        oom, card_bytes = self._capture.last_oom, self._capture.card_bytes
        if not oom or card_bytes is None:
            return None
        cap_bytes = self._result["cap_bytes"]
        if self.trace is not None and len(ooms := self.trace.where(Kind.OOM)):
            return oom_record(oom | describe_request(self.trace, int(ooms[-1]), card_bytes, cap_bytes))
        verdict = judge(oom["requested_bytes"], oom["live_bytes"], card_bytes, cap_bytes)
        return oom_record(oom) | OomRecord(
            card_bytes=card_bytes, cap_bytes=cap_bytes, verdict=verdict, phase=self._capture.phase
        )

    def final_oom(self) -> OomRecord | None:
        """`last_oom`, if it reached the job and nothing was allocated after it, as far as the trace shows."""
        went_on = self.trace is not None and len(self.trace.where(Kind.OOM)) and self.trace.final_oom is None
        return None if went_on else self.last_oom()

    def weigh_survived_ooms(self) -> None:
        """For a job that did not end in one. If it caught the error, it may have skipped the work that did not fit."""
        if not (oom := self.last_oom()):
            return
        where = f" at {oom['requested_at']}" if "requested_at" in oom else ""
        request = f"{format_bytes(oom['requested_bytes'])}{where}"
        if not self._capture.ooms_raised and not self._spec.shares_with_cupy:
            fallback = "so PyTorch took one of cuDNN's other engines, which may be slower"
            self._result["notes"].append(f"a workspace of {request} did not fit, {fallback}")
            return
        others = f", as did {self._capture.ooms_raised - 1} before it" if self._capture.ooms_raised > 1 else ""
        text = f"a request for {request} ran out of memory{others}, and the job caught the error and went on"
        add_doubt(self._result, "caught_oom", text)
