"""What a job that ended well may have left undone, as its processes and the rehearsal show it from outside."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from ...probe.capture import PROCESSES, WANTED_CARD, Capture
from ..findings import read_record
from ..findings.base import Finding, Room
from ..findings.outside import ProcessesTogether
from ..findings.settings import MoreCards
from ..findings.unseen import CommandFailed, CommandNotStarted, GpuUnused, ProcessUnseen, Refused, StepTasks
from ..records.files import LOG
from ..records.result import Figures
from ..records.spec import TrialSpec
from .failed_commands import commands_not_started
from .slurm import SLURM_FOLDER, skipped_tasks
from .supervisor import JobExit

_MOST_OF_A_KIND = 3


def unseen_work(job: JobExit, spec: TrialSpec, folder: Path, figures: Figures, *, is_ours: bool) -> Iterator[Finding]:
    """`is_ours`: the job failed after we shortened it, and its launcher with it."""
    yield from _of_processes(job, spec, is_ours)
    for name in list(dict.fromkeys(commands_not_started(folder / LOG)))[:_MOST_OF_A_KIND]:
        yield CommandNotStarted(name)
    for record in skipped_tasks(folder / PROCESSES / SLURM_FOLDER):
        if record["code"] != StepTasks.reads or figures.get("world_size", 1) == 1:  # ranks are run in turn
            yield from read_record(record, Room())
    if refused := figures.get("refused_connections"):
        yield Refused(refused)
    if spec.device.kind != "cpu":
        yield from _of_the_card(job, spec, folder)


def _of_processes(job: JobExit, spec: TrialSpec, is_ours: bool) -> Iterator[Finding]:
    named = set()
    for report in job.reports:
        if report.error and not is_ours:
            yield ProcessUnseen("failed", report.program, report.error.reason)
        elif report.capture.was_terminated:
            yield ProcessUnseen("terminated", report.program)
        elif report.was_killed_on_the_card and spec.device.kind != "cpu":
            yield ProcessUnseen("killed", report.program)
        else:
            continue
        named.add(report.capture.pid)
    for capture in job.outlived:
        yield ProcessUnseen("outlived", f"python {capture.command}")
    failed = [] if is_ours else [each for each in job.failed if each.pid not in named]
    for program in failed[:_MOST_OF_A_KIND]:
        yield CommandFailed(str(program), program.exit_code)


def _of_the_card(job: JobExit, spec: TrialSpec, folder: Path) -> Iterator[Finding]:
    if (wanted := folder / PROCESSES / WANTED_CARD).exists():
        yield ProcessUnseen("unfollowed", wanted.read_text(errors="replace").partition("\n")[0])
    users = [report for report in job.reports if report.used_the_gpu]
    if not users:
        yield GpuUnused()
    cards = {card for each in users for card in each.capture.card_peaks}
    if spec.device.count and len(cards) > spec.device.count:
        yield MoreCards(len(cards), spec.device.count)
    totals = [_most_at_once([each.capture for each in users], card, spec.device.context_bytes) for card in cards]
    if spec.budget_bytes and max(totals, default=0) > spec.budget_bytes:
        yield ProcessesTogether(max(totals))


def _most_at_once(users: list[Capture], card: str, context_bytes: int) -> int:
    """If the processes that overlap in time all peaked together. Each has a context of its own."""
    sharers = [each for each in users if card in each.card_peaks]
    spans = [(each.cuda_started_s or 0, each.ended_s or 0, each.card_peaks[card]) for each in sharers]
    totals = [sum(peak + context_bytes for start, end, peak in spans if start <= now <= end) for now, _, _ in spans]
    return max(totals) if len(sharers) > 1 else 0
