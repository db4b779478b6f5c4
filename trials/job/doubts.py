"""What casts doubt on a job that ended well, as its processes and the rehearsal show it from outside."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from ...devices.units import format_bytes
from ...probe.capture import PROCESSES, WANTED_CARD
from ..analysis.wording import DOUBTS, worded
from ..listing import first_few
from ..records.files import LOG
from ..records.result import DoubtCode, Result
from ..records.spec import TrialSpec
from .failed_commands import commands_not_started
from .process_report import ProcessReport
from .slurm import SLURM_FOLDER, skipped_tasks
from .supervisor import Ending

Doubts = Iterator[tuple[DoubtCode, str]]

_MOST_OF_A_KIND = 3


def doubts_of_job(ending: Ending, spec: TrialSpec, folder: Path, result: Result) -> Doubts:
    yield from _of_unseen_work(ending, spec, folder)
    for finding in skipped_tasks(folder / PROCESSES / SLURM_FOLDER):
        if finding["code"] != "step_tasks" or result.get("world_size", 1) == 1:  # ranks are run in turn
            yield DOUBTS[finding["code"]][0], worded(DOUBTS[finding["code"]][1], finding)
    if refused := result.get("refused_connections"):
        yield "refused", f"the rehearsal refused {first_few(refused, 1)}, so what would follow from that was not seen"
    if spec.device.kind != "cpu":
        yield from _of_the_card(ending, spec, folder)


def _of_unseen_work(ending: Ending, spec: TrialSpec, folder: Path) -> Doubts:
    named = set()
    for report in ending.reports:
        if report.error:
            why = report.error["reason"]
            yield "process_unseen", f"a thread or child of the job failed, so its work was not seen: {why}"
        elif report.was_terminated:
            yield "process_unseen", f"`python {report.command}` was ended by SIGTERM, so its later work was not seen"
        elif report.cuda_started_s is not None and report.ended_s is None and spec.device.kind != "cpu":
            yield "process_unseen", f"`python {report.command}` started CUDA and was killed, so its memory was not seen"
        else:
            continue
        named.add(report.pid)
    for report in ending.outlived:
        yield "process_unseen", f"`python {report.command}` was still running when the script ended, and was stopped"
    for program in [each for each in ending.failed if each.pid not in named][:_MOST_OF_A_KIND]:
        how = "was killed" if program.status is None else f"exited with code {program.status}"
        yield "command_failed", f"`{program}` {how} and the job went on, so that command's work was not seen"
    for name in list(dict.fromkeys(commands_not_started(folder / LOG)))[:_MOST_OF_A_KIND]:
        yield "command_failed", f"the shell could not run or open `{name}` and went on, so that work was not seen"


def _of_the_card(ending: Ending, spec: TrialSpec, folder: Path) -> Doubts:
    if (wanted := folder / PROCESSES / WANTED_CARD).exists():
        program = wanted.read_text(errors="replace").partition("\n")[0]
        yield "process_unseen", f"a child that cannot be followed, {program}, looked for a GPU and was given none"
    users = [report for report in ending.reports if report.used_the_gpu]
    if not users:
        yield "gpu_unused", "the job never used the GPU"
    by_card = [[each for each in users if each.card == card] for card in {report.card for report in users}]
    totals = [_most_at_once(sharers, spec.device.context_bytes) for sharers in by_card if len(sharers) > 1]
    if spec.budget_bytes and max(totals, default=0) > spec.budget_bytes:
        need = f"together may need {format_bytes(max(totals))}"
        yield "processes_together", f"processes that ran at once were each measured alone, and {need}"


def _most_at_once(users: list[ProcessReport], context_bytes: int) -> int:
    """If the processes that overlap in time all peaked together. Each has a context of its own."""
    spans = [(each.cuda_started_s or 0, each.ended_s or 0, each.result["peak_live_bytes"]) for each in users]
    totals = [sum(peak + context_bytes for start, end, peak in spans if start <= now <= end) for now, _, _ in spans]
    return max(totals, default=0)
