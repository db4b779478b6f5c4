"""One run from the reports of all the processes of a user's job."""

from __future__ import annotations

import math
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...devices.torch_build import NEWEST_TORCH, release_of
from ...devices.units import format_bytes
from ..child import describe_exit
from ..findings.base import Finding
from ..findings.settings import NewerTorch, OtherEnvironment, OwnEnvironment, SeveralCards, SeveralProcesses
from ..findings.unseen import FailedAfterShortening, NoRequest
from ..findings.vllm import FailedOnAnswers
from ..records.files import LOG, TRACE
from ..records.fingerprint import versions
from ..records.options import Environment, JobOptions
from ..records.result import Figures, figures_of
from ..records.spec import TrialSpec
from ..rehearsal.layer import Layer
from ..rehearsal.secret_files import JobScrubber
from ..run import FINISHED, STOPPED_BY_USER, Ending, How, Run
from .idle_server import asking_command
from .process_report import ProcessReport
from .supervisor import JobExit
from .unseen_work import unseen_work

_LOG_TAIL_BYTES = 500
_MOST_REFUSALS = 100
_SOON_S = 10  # a job that fails so soon after a refusal is taken to have failed of it


def run_of_job(job: JobExit, spec: TrialSpec, folder: Path, known: Figures) -> Run:
    """Also moves the trace of the process whose figures it has into place."""
    options, reports = spec.options_as(JobOptions), job.reports
    ending, culprit = _ending(job, folder)
    shown = culprit if culprit and culprit.used_the_gpu else _largest(reports)
    if shown and shown.run.trace:
        shown.run.trace.replace(folder / TRACE)
    figures = known | (shown.run.figures if shown else Figures())
    figures.update(_of_ranks(reports, figures) | _of_environment(options.environment, figures))
    figures.pop("est_total_s", None)
    figures.update(_total_time(reports))
    figures = _with_vllm(figures, reports)
    if refused := Layer(folder).refused_connections():
        figures["refused_connections"] = refused[-_MOST_REFUSALS:]

    findings, suspect, is_ours = [], None, False
    if ending.how is How.FAILED and refused and _ended_of_refusal(culprit, folder):
        ending = Ending(How.FAILED, _refusal_in_words(refused[-1]))
    elif ending.how is How.FAILED and (failed := culprit or _largest(_exited_with_an_error(job))):
        suspect, is_ours = (
            failed.run.suspect,
            "shortened_at" in failed.run.figures or failed.capture.has_found("vllm_answers"),
        )
    ended_well, world_size = ending == FINISHED or is_ours, figures.get("world_size", 1)
    if ended_well and spec.device.kind == "virtual" and options.rank >= world_size:
        ending = Ending(How.FAILED, f"rank={options.rank} is outside the job, whose world size is {world_size}")
        ended_well = False
    elif is_ours:
        kind = FailedOnAnswers if "vllm" in figures else FailedAfterShortening
        findings.append(kind(ending.reason))
    findings += _about_environment(options.environment, figures)
    findings += [finding for report in reports for finding in report.run.findings]
    if ended_well:
        if job.server and not _is_vllms_server(reports):
            findings.append(NoRequest(*job.server))
            if not (job.server.was_asked and options.argv[0].endswith("sh")):  # Gradio, for one, asks itself
                figures["asking_command"] = asking_command(options.as_typed, job.server.port)
        findings += unseen_work(job, spec, folder, figures, is_ours=is_ours)
        if spec.device.kind != "cpu":
            figures.setdefault("peak_live_bytes", 0)
    if shown:
        findings += _about_sharing(reports, shown, figures)

    guesses = tuple(guess for report in reports for guess in report.run.guesses)
    ranks = next((each.run.ranks_to_run for each in reversed(reports) if each.run.ranks_to_run is not None), None)
    luck = next((each.run.luck for each in reports if each.run.luck), None)
    run = Run(ending, figures, tuple(findings), guesses, suspect, ranks, luck)
    return _without_secrets(run, JobScrubber(Layer(folder)))


def _ending(job: JobExit, folder: Path) -> tuple[Ending, ProcessReport | None]:
    """With the process that decided it."""
    for report in job.reports:
        if report.is_overlap:
            return report.run.ending, report
    for how in (How.REFUSED, How.OUT_OF_MEMORY):  # in any process, even if the script ignores how its child ended
        for report in job.reports:
            if report.run.ending.how is how:
                return report.run.ending, report
    if job.code is None:
        return STOPPED_BY_USER, None
    if job.code == 0:
        return FINISHED, None
    for report in job.reports:
        if report.last_oom and not report.error:  # it caught the error only to report it, as launchers do
            reason = f"a request for {format_bytes(report.last_oom['requested_bytes'])} ran out of memory"
            return Ending(How.OUT_OF_MEMORY, reason, report.last_oom), report
    # A launcher's own error only says that a worker failed, so a worker's comes first.
    for report in sorted(job.reports, key=lambda report: report.capture.pid == job.top_pid):
        if report.error:
            return report.error, report
    if job.code in (-signal.SIGSYS, 128 + signal.SIGSYS):
        reason = (
            "a static program tried to write a file or to connect, which a rehearsal cannot follow: see "
            "workload.files=direct and workload.network=direct"
        )
        return Ending(How.REFUSED, reason), None
    last_words = _last_line(folder / LOG) if job.code > 0 else ""
    return Ending(How.FAILED, f"the script {describe_exit(job.code)}" + (f": {last_words}" if last_words else "")), None


def _last_line(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - _LOG_TAIL_BYTES, 0))
        return file.read().decode(errors="replace").strip().rpartition("\n")[2]


def _largest(reports: list[ProcessReport]) -> ProcessReport | None:
    return max(reports, key=lambda report: report.run.figures.get("peak_live_bytes", -1), default=None)


def _exited_with_an_error(job: JobExit) -> list[ProcessReport]:
    """A process that calls sys.exit has no error to show."""
    return [report for report in job.reports if report.capture.pid in {program.pid for program in job.failed}]


def _ended_of_refusal(culprit: ProcessReport | None, folder: Path) -> bool:
    failure = culprit.capture.failure if culprit else None
    if failure and failure.of_refused_connection is not None:
        return failure.of_refused_connection
    return time.time() - (Layer(folder).root / "refused").stat().st_mtime < _SOON_S


def _refusal_in_words(refused: str) -> str:
    return (
        f"a rehearsal affects nothing outside itself, and the job ended when this was refused: {refused}. Turn that "
        "off in the job. workload.network=direct lets it connect, and send numbers that nobody computed; to reach "
        "other processes it needs workload.files=direct as well"
    )


def _of_ranks(reports: list[ProcessReport], shown: Figures) -> Figures:
    """A job that forms no process group has its rank only from its launcher."""
    ranked = [each for each in (shown, *(report.run.figures for report in reports)) if "world_size" in each]
    if not ranked:
        return {}
    figures = Figures(world_size=ranked[0]["world_size"], rank=ranked[0]["rank"])
    if figures["world_size"] > 1:
        peaks = sorted((each.get("peak_live_bytes", 0), each["rank"]) for each in ranked)
        figures["rank_peaks"] = {str(rank): peak for peak, rank in peaks}
    return figures


def _is_vllms_server(reports: list[ProcessReport]) -> bool:
    """It needs no request, since it has run its largest batch as it started."""
    users = [each.run.figures for each in reports if each.used_the_gpu]
    return bool(users) and all(each.get("vllm", {}).get("is_server") for each in users)


def _with_vllm(figures: Figures, reports: list[ProcessReport]) -> Figures:
    """Those of its last engine, whichever process is shown. Its shortened requests tell nothing of time."""
    engines = [each for each in reports if "vllm" in each.run.figures]
    if not engines:
        return figures
    last = max(engines, key=lambda each: each.capture.cuda_started_s or 0).run.figures
    if figures.get("world_size") == 1:
        figures = figures_of({**figures, "world_size": None, "rank": None})
    untimed = {key: value for key, value in figures.items() if not key.startswith(("est_", "sample"))}
    return figures_of(untimed | {"vllm": last["vllm"], "kv_cache_tokens": last.get("kv_cache_tokens")})


def _total_time(reports: list[ProcessReport]) -> Figures:
    """Processes take turns on one card, and cards work side by side. It is not known if one of them was stopped."""
    by_card: defaultdict[str, float] = defaultdict(float)
    for report in reports:
        if report.run.figures.get("launches"):
            by_card[report.capture.card] += report.run.figures.get("est_total_s", math.inf)
    total_s = max(by_card.values(), default=math.inf)
    return Figures(est_total_s=total_s) if total_s < math.inf else Figures()


def _of_environment(started_in: Environment, shown: Figures) -> Figures:
    """The job's processes say where they ran, since a shell script may activate another environment."""
    figures = Figures(environment=shown.get("environment", started_in.folder or sys.prefix))
    theirs = shown.get("versions")
    if not theirs and started_in.torch_build:
        torch, cuda = started_in.torch_build
        theirs = {"python": started_in.python, "torch": torch} | ({"cuda": cuda} if cuda else {})
    if theirs:
        figures["versions"] = theirs | {"alloclab": versions()["alloclab"]}
    return figures


def _about_environment(started_in: Environment, figures: Figures) -> Iterator[Finding]:
    if "versions" in figures and release_of(torch := figures["versions"]["torch"]) > NEWEST_TORCH:
        yield NewerTorch(torch, ".".join(map(str, NEWEST_TORCH)))
    if figures["environment"] == sys.prefix and started_in.why_own:
        kind = OtherEnvironment if started_in.is_doubtful else OwnEnvironment
        yield kind(versions()["torch"], started_in.why_own)


def _about_sharing(reports: list[ProcessReport], shown: ProcessReport, figures: Figures) -> Iterator[Finding]:
    users = [report for report in reports if report.used_the_gpu]
    if len(cards := {report.capture.card for report in users}) > 1:
        yield SeveralCards(len(cards), f"rank {figures['rank']}" if "rank" in figures else f"`{shown.program}`")
    elif len(users) > 1:
        yield SeveralProcesses(len(users), f"`{shown.program}`")


def _without_secrets(run: Run, scrubber: JobScrubber) -> Run:
    def scrubbed(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [scrubbed(each) for each in value]
        return scrubber.text(value) if isinstance(value, str) else value

    findings = (replace(each, **{key: scrubbed(value) for key, value in vars(each).items()}) for each in run.findings)
    run = run.with_figures({"refused_connections": scrubbed(run.figures.get("refused_connections"))})
    return replace(run, ending=run.ending._replace(reason=scrubbed(run.ending.reason)), findings=tuple(findings))
