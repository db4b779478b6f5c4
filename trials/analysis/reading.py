"""One process's run, from its capture."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...probe.capture import Capture, Failure, Recording
from ...traces.builder import Builder
from ...traces.diagnose import describe_request, overlap_in
from ...traces.format import Kind, Trace
from ...traces.formats.oom_message import diagnose_messages
from ...traces.kinds import label_blocks
from ...traces.oom_record import OomRecord, oom_record
from ...traces.verdict import judge
from ..findings import read_record
from ..findings.base import Finding, Room
from ..findings.outside import SmallerWorkspace
from ..findings.refusals import reason_of
from ..findings.replayed import OfTheTrace
from ..findings.unseen import CaughtOom
from ..records.result import Figures, figures_of
from ..records.spec import TrialSpec
from ..run import Ending, Guess, How, Luck, Run
from .peak import describe_peak, growth_in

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
    def __init__(self, capture: Capture, recording: Recording | None, spec: TrialSpec) -> None:
        self._capture, self._spec = capture, spec
        self.figures: Figures = figures_of(capture.figures)
        self.trace: Trace | None = None
        self.overlap: str | None = None  # of two live blocks, which overturns whatever else happened
        if "cap_bytes" in self.figures:
            self.figures["outside_allocator_bytes"] = spec.device.context_bytes + capture.nccl_bytes
        if recording:
            self._read_trace(recording)

    def _read_trace(self, recording: Recording) -> None:
        spec, figures, has_allocator = self._spec, self.figures, "cap_bytes" in self.figures
        meta: dict[str, Any] = {"source": "a run on the CPU"}
        if has_allocator:
            meta = {
                "source": f"workload={spec.workload} on {spec.device.label}",
                "allocator": figures["allocator"],
                "allocator_options": figures.get("allocator_options", spec.allocator.options),
                "card_bytes": self._capture.card_bytes,
                "cap_bytes": figures["cap_bytes"],
                "fallbacks": [(size, least) for size, least in self._capture.fallbacks],
            }
        trace = trace_of(recording, **meta)
        # A trace of PyTorch's own history can lack a free that another thread made.
        if has_allocator and not trace.notes and (overlap := overlap_in(trace)):
            self.overlap = overlap
            return
        if has_allocator and (lost := figures["allocations"] - len(trace.where(Kind.ALLOC))) > 0:
            trace.notes.append(f"the trace lacks {lost} allocations that other threads made")
        figures.setdefault("peak_live_bytes", trace.peak_live_bytes)
        if trace.least_peak_bytes < trace.peak_live_bytes:
            figures["least_peak_bytes"] = trace.least_peak_bytes
        for event, kinds in recording.labels:
            label_blocks(trace, trace.start_events + event, dict(kinds))
        figures.update(
            describe_peak(
                trace, figures, generates=spec.generation is not None or "weight_bytes" in figures.get("vllm", {})
            )
        )
        self.trace = trace

    def save_trace(self, path: Path) -> None:
        if self.trace is not None and self._spec.trace:
            self.trace.save(path)

    def run(self, ending: Ending) -> Run:
        capture = self._capture
        ending = Ending(How.FAILED, self.overlap) if self.overlap else ending
        findings = list(self._findings())
        if ending.how is not How.OUT_OF_MEMORY and (survived := self._survived_oom()):
            findings.append(survived)
        guesses = tuple(Guess(*each) for each in capture.guesses)
        ranks_to_run = None if capture.ranks_to_run is None else tuple(capture.ranks_to_run)
        luck = Luck(**capture.luck) if capture.luck else None
        return Run(ending, self.figures, tuple(findings), guesses, ranks_to_run=ranks_to_run, luck=luck)

    def _findings(self) -> Iterator[Finding]:
        capture, figures = self._capture, self.figures
        if self.trace is not None:
            yield from map(OfTheTrace, self.trace.notes)
        sizes = (figures.get(key, 0) for key in ("peak_live_bytes", "peak_reserved_bytes", "cap_bytes"))
        room = Room(*sizes, has_failed=capture.failure is not None, had_oom=capture.last_oom is not None)
        for record in capture.findings:
            yield from read_record(record, room)
        how = {"was_stopped": capture.was_stopped, "was_projected": capture.has_found("kept")}
        if self.trace is not None and (growth := growth_in(self.trace, figures, **how)):
            yield growth

    def ending_of(self, failure: Failure) -> Ending:
        if failure.refusal:
            return Ending(How.REFUSED, reason_of(failure.refusal))
        if failure.oom_text is not None and "cap_bytes" in self.figures:
            unknown = {"verdict": "unknown", "phase": self._capture.phase}
            oom = self.last_oom() or oom_record(unknown | next(iter(diagnose_messages(failure.oom_text)), {}))
            if "vllm" in self.figures:  # whose own figures say what its message leaves open
                oom = oom_record({**oom, "caveats": None, "remarks": None})
            return Ending(How.OUT_OF_MEMORY, failure.text.partition("\n")[0], oom)
        if self._is_the_virtual_gpus(failure):
            error = failure.text.strip().partition("\n")[0][:300]
            gap = "this is a gap in alloclab's virtual GPU, and no fault of the job's"
            return Ending(How.REFUSED, f"{gap}. trial.log names the call: {error}")
        return Ending(How.FAILED, f"{failure.kind}: {failure.text}"[:2000])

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
        cap_bytes = self.figures["cap_bytes"]
        if self.trace is not None and len(ooms := self.trace.where(Kind.OOM)):
            record = oom_record(oom | describe_request(self.trace, int(ooms[-1]), card_bytes, cap_bytes))
        else:
            verdict = judge(oom["requested_bytes"], oom["live_bytes"], card_bytes, cap_bytes)
            known = OomRecord(card_bytes=card_bytes, cap_bytes=cap_bytes, verdict=verdict, phase=self._capture.phase)
            record = oom_record(oom) | known
        if others_bytes := self._capture.others_bytes:
            record["others_bytes"] = others_bytes
            if card_bytes < record["live_bytes"] + record["requested_bytes"] <= card_bytes + others_bytes:
                record["verdict"] = "others"
        return record

    def final_oom(self) -> OomRecord | None:
        """`last_oom`, if it reached the job and nothing was allocated after it, as far as the trace shows."""
        went_on = self.trace is not None and len(self.trace.where(Kind.OOM)) and self.trace.final_oom is None
        return None if went_on else self.last_oom()

    def _survived_oom(self) -> Finding | None:
        if not (oom := self.last_oom()):
            return None
        line, raised = oom.get("requested_at", ""), self._capture.ooms_raised
        if not raised and not self._spec.shares_with_cupy:  # PyTorch's own code caught it
            return SmallerWorkspace(oom["requested_bytes"], line)
        return CaughtOom(oom["requested_bytes"], line, max(raised - 1, 0))
