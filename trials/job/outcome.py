"""One result from the reports of all the processes of a user's job."""

from __future__ import annotations

import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from ...devices.torch_build import NEWEST_TORCH, release_of
from ...devices.units import format_bytes
from ..child import describe_exit
from ..records.files import LOG, TRACE
from ..records.fingerprint import versions
from ..records.options import Environment, ScriptOptions
from ..records.result import DoubtCode, Result, add_doubt, fields_of
from ..records.spec import INTERRUPTED, TrialSpec
from ..rehearsal.layer import Layer
from ..rehearsal.secret_files import JobScrubber
from .doubts import doubts_of_job
from .process_report import ProcessReport
from .supervisor import Ending

_LISTS = ("notes", "inexact", "doubts", "doubt_codes", "guesses")
_CUT_SHORT = {"stopped_early", "failed_after_shortening", "process_unseen", "command_failed", "refused"}
_ONLY_RAISE_THE_NEED = ("caught_oom", "stopped_early")  # so they cannot overturn an OOM
_LOG_TAIL_BYTES = 500
_MOST_REFUSALS = 100
_SOON_S = 10  # a job that fails so soon after a refusal is taken to have failed of it


def conclude(ending: Ending, spec: TrialSpec, folder: Path, result: Result) -> Result:
    """Adds the figures to `result`, moves their trace into place, and returns the status and reason."""
    outcome, culprit = _outcome(ending, folder)
    shown = culprit if culprit and culprit.used_the_gpu else _largest(ending.reports)
    if shown:
        result.update(fields_of({key: value for key, value in shown.result.items() if key not in _LISTS}))
        if (trace := shown.trace_path(folder)).exists():
            trace.replace(folder / TRACE)
    if guesses := [guess for report in ending.reports for guess in report.result.get("guesses", ())]:
        result["guesses"] = guesses
    if refused := Layer(folder).refused_connections():
        result["refused_connections"] = refused[-_MOST_REFUSALS:]
    if outcome["status"] == "failed" and outcome["reason"] != INTERRUPTED:
        outcome = _lay_the_blame(outcome, culprit, ending, folder, result)
    _add_environment(spec.options_as(ScriptOptions).environment, result)
    _add_rank(ending.reports, result)
    wanted_rank = spec.options_as(ScriptOptions).rank
    if spec.device.kind == "virtual" and outcome["status"] == "ok" and wanted_rank >= result.get("world_size", 1):
        reason = f"rank={wanted_rank} is outside the job, whose world size is {result.get('world_size', 1)}"
        outcome = Result({"status": "failed", "reason": reason})
    if spec.device.kind != "cpu" and outcome["status"] == "ok":
        result.setdefault("peak_live_bytes", 0)
    for key in ("notes", "inexact"):
        remarks = [*result.get(key, ()), *(each for report in ending.reports for each in report.result.get(key, ()))]
        result[key] = list(dict.fromkeys(remarks))
    for code, doubt in dict.fromkeys(_doubts_of_processes(ending)):
        if code == "assumed_dtype" and outcome["status"] == "ok":  # narrower weights would fit too
            result["inexact"].append(doubt)
        elif not (code in _ONLY_RAISE_THE_NEED and outcome["status"] == "oom"):
            add_doubt(result, code, doubt)
    if outcome["status"] == "ok":
        for code, doubt in doubts_of_job(ending, spec, folder, result):
            add_doubt(result, code, doubt)
        if "steps" in result and _CUT_SHORT.isdisjoint(result.get("doubt_codes", ())):
            result["seen"] = [*result.get("seen", ()), "end"]
    if len(cards := {report.card for report in ending.reports if report.used_the_gpu}) > 1 and shown:
        whose = f"rank {result['rank']}" if "rank" in result else f"`python {shown.command}`"
        result["notes"].append(f"{len(cards)} cards were used. The figures are those of the fullest, {whose}")
    elif (count := sum(report.used_the_gpu for report in ending.reports)) > 1 and shown:
        result["notes"].append(f"{count} processes used the card. The figures are those of `python {shown.command}`")
    if spec.device.kind != "virtual" and not result["inexact"]:
        del result["inexact"]
    scrubber = JobScrubber(Layer(folder))
    for key in ("notes", "inexact", "doubts", "refused_connections"):
        if key in result:
            result[key] = list(map(scrubber.text, result[key]))
    if "reason" in outcome:
        outcome["reason"] = scrubber.text(outcome["reason"])
    return outcome


def _add_environment(started_in: Environment, result: Result) -> None:
    """The job's processes say where they ran, since a shell script may activate another environment."""
    if "versions" not in result and started_in.torch_build:
        torch, cuda = started_in.torch_build
        result["versions"] = {"python": started_in.python, "torch": torch} | ({"cuda": cuda} if cuda else {})
    if "versions" in result:
        result["versions"]["alloclab"] = versions()["alloclab"]
        if release_of(torch := result["versions"]["torch"]) > NEWEST_TORCH:
            known = ".".join(map(str, NEWEST_TORCH))
            text = f"torch {torch} is newer than {known}, the last that alloclab has been run under"
            result.setdefault("notes", []).append(text)
    if result.setdefault("environment", started_in.folder or sys.prefix) == sys.prefix and started_in.why_own:
        text = f"the job ran in alloclab's own environment, with torch {versions()['torch']}: {started_in.why_own}"
        if started_in.is_doubtful:
            add_doubt(result, "other_environment", text)
        else:
            result.setdefault("notes", []).append(text)


def _lay_the_blame(
    outcome: Result, culprit: ProcessReport | None, ending: Ending, folder: Path, result: Result
) -> Result:
    """A job may fail of what the rehearsal did to it: a refusal, a shortened loop or a placeholder."""
    ended_of_refusal = culprit.ended_of_refusal if culprit else None
    if ended_of_refusal is None:
        ended_of_refusal = time.time() - (Layer(folder).root / "refused").stat().st_mtime < _SOON_S
    if ended_of_refusal and (refused := result.get("refused_connections")):
        reason = (
            f"a rehearsal affects nothing outside itself, and the job ended when this was refused: {refused[-1]}. Turn "
            "that off in the job. workload.network=direct lets it connect, and send numbers that nobody computed"
        )
        return {"status": "failed", "reason": reason}
    # A process that calls sys.exit has no error to show.
    exited = [report for report in ending.reports if report.pid in {program.pid for program in ending.failed}]
    if not (culprit := culprit or _largest(exited)):
        return outcome
    if "shortened_at" in culprit.result:
        text = "the job failed after we shortened it, of its own mistake or of that; steps=null runs all of it"
        add_doubt(result, "failed_after_shortening", f"{text}. {outcome['reason']}")
        for report in ending.reports:  # its launcher failed with it
            report.error = None
        ending.failed = []
        return Result(status="ok")
    if culprit.suspect:
        result["suspect"] = culprit.suspect
    return outcome


def _add_rank(reports: list[ProcessReport], result: Result) -> None:
    """A job that forms no process group has its rank only from its launcher."""
    for report in reports:
        if "world_size" in report.result and "world_size" not in result:
            result.update({"world_size": report.result["world_size"], "rank": report.result["rank"]})
        if "ranks_to_run" in report.result:
            result["ranks_to_run"] = report.result["ranks_to_run"]
    if result.get("world_size", 1) > 1:
        peaks = sorted(
            (each.result.get("peak_live_bytes", 0), each.result["rank"]) for each in reports if "rank" in each.result
        )
        result["rank_peaks"] = {str(rank): peak for peak, rank in peaks}


def _largest(reports: list[ProcessReport]) -> ProcessReport | None:
    return max(reports, key=lambda report: report.result.get("peak_live_bytes", -1), default=None)


def _outcome(ending: Ending, folder: Path) -> tuple[Result, ProcessReport | None]:
    """The status and reason, and the process that decided them."""
    for report in ending.reports:
        if report.error and report.is_overlap:
            return report.error, report
    for status in ("unsupported", "oom"):  # in any process, even if the script ignores how its child ended
        for report in ending.reports:
            if report.error and report.error["status"] == status:
                return report.error, report
    if ending.code is None:
        return {"status": "failed", "reason": INTERRUPTED}, None
    if ending.code == 0:
        return {"status": "ok"}, None
    for report in ending.reports:
        if report.last_oom and not report.error:  # it caught the error only to report it, as launchers do
            reason = f"a request for {format_bytes(report.last_oom['requested_bytes'])} ran out of memory"
            return {"status": "oom", "reason": reason, "oom": report.last_oom}, report
    # A launcher's own error only says that a worker failed, so a worker's comes first.
    for report in sorted(ending.reports, key=lambda report: report.pid == ending.top_pid):
        if report.error:
            return report.error, report
    if ending.code in (-signal.SIGSYS, 128 + signal.SIGSYS):
        reason = (
            "a static program tried to write a file or to connect, which a rehearsal cannot follow: see "
            "workload.files=direct and workload.network=direct"
        )
        return {"status": "unsupported", "reason": reason}, None
    last_words = _last_line(folder / LOG) if ending.code > 0 else ""
    reason = f"the script {describe_exit(ending.code)}" + (f": {last_words}" if last_words else "")
    return {"status": "failed", "reason": reason}, None


def _last_line(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - _LOG_TAIL_BYTES, 0))
        return file.read().decode(errors="replace").strip().rpartition("\n")[2]


def _doubts_of_processes(ending: Ending) -> Iterator[tuple[DoubtCode, str]]:
    for report in ending.reports:
        codes = cast(list[DoubtCode], report.result.get("doubt_codes", []))
        yield from zip(codes, report.result.get("doubts", ()), strict=True)
