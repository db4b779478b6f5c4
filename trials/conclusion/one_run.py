"""What one run comes to by itself."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ..findings.base import Finding
from ..findings.replayed import InUncappedRun, StageEnded
from ..findings.unseen import FailedAfterShortening
from ..records.result import Status
from ..run import How, Run
from .record import Remark

_STATUSES: dict[How, Status] = {
    How.FINISHED: "ok",
    How.OUT_OF_MEMORY: "oom",
    How.REFUSED: "unsupported",
    How.TIMED_OUT: "timeout",
    How.INTERRUPTED: "failed",
    How.FAILED: "failed",
}


def status_of(run: Run) -> Status:
    """A leap alters a job's state, so a failure after it is our doubt and not the user's error."""
    if run.ending.how is How.FAILED and any(isinstance(each, FailedAfterShortening) for each in run.findings):
        return "ok"
    return _STATUSES[run.ending.how]


def is_decided(run: Run) -> bool:
    return status_of(run) in ("ok", "oom")


def weighed(findings: Iterable[Finding], status: Status) -> list[Remark]:
    """Those that matter, each once."""
    remarks: dict[str, Remark] = {}
    for finding in findings:
        if weight := finding.weigh(status):
            prefix = "" if finding.on_rank is None else f"on rank {finding.on_rank}, "
            data = vars(finding) | ({} if finding.name == finding.code else {"kind": finding.name})
            remark = Remark(finding.code, weight, prefix + finding.sentence(), data)
            remarks.setdefault(remark.sentence, remark)
    return list(remarks.values())


def heard_from(uncapped: Run) -> Iterator[Finding]:
    for remark in weighed(uncapped.findings, status_of(uncapped)):
        yield InUncappedRun(remark.sentence)


def unfinished(run: Run) -> StageEnded:
    return StageEnded(run.purpose.value, status_of(run), run.ending.reason)
