"""Runs a user's job as a child of the worker, and ends everything that the job started."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...allocators.interface import folder_of_backend
from ...devices.libraries import library_path
from ...devices.virtual import visible_cards
from ...probe.capture import ENOUGH_SEEN, PROCESSES, Capture, read_captures
from ...probe.processes import STOP_SIGNAL, descendants, kill_descendants
from ...probe.settings import Settings
from ...probe.torch_import import BYTECODE_VARIABLE, CUPY_VARIABLE, NO_CARD_FOLDER, followed
from ..child import adopt_orphans
from ..errors import Unsupported
from ..records.files import cache_folder, shared_by_ranks
from ..records.options import JobOptions
from ..records.secrets import revealed, without_stand_ins
from ..records.spec import TrialSpec
from ..rehearsal.layer import Layer
from ..rehearsal.secret_files import JobScrubber
from .environment import activated
from .failed_commands import Program, programs_that_failed
from .idle_server import IdleServer, Server
from .process_report import ProcessReport, report_of
from .slurm import SLURM_FOLDER, with_stand_ins

_LINGER_S = 3  # for helpers, such as data loaders and compile workers, to notice that the job has ended
_STOP_S = 12  # for a process that is asked to stop, to save its peak and its trace
_POLL_S = 0.02
_LONGEST_LINE_BYTES = 1 << 20


@dataclass(frozen=True)
class JobExit:
    code: int | None  # None if the job was stopped
    reports: list[ProcessReport]
    top_pid: int
    outlived: list[Capture]  # had imported torch, and were still running after the job's end
    failed: list[Program]  # before any was stopped
    server: Server | None = None  # as which it was stopped


def supervise(command: Sequence[str], spec: TrialSpec, settings: Settings, folder: Path) -> JobExit:
    rank = settings.rank if spec.device.kind == "virtual" else None
    environment = _prepare(spec, settings, folder)
    try:
        environment = with_stand_ins(environment, command, (folder / PROCESSES / SLURM_FOLDER).absolute(), rank)
    except ValueError as error:
        raise Unsupported(f"the script's #SBATCH lines cannot be followed: {error}") from error
    cwd = spec.options_as(JobOptions).cwd
    asked_to_stop: list[int] = []
    signal.signal(STOP_SIGNAL, lambda number, _: asked_to_stop.append(number))
    adopt_orphans()
    job = subprocess.Popen(
        revealed(command),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd=cwd,
        env=environment,
        process_group=0,  # as from a shell, so that its `kill 0` reaches only itself
    )
    server = IdleServer(Layer(folder), serves_outside=not spec.guards_network)
    (copying := threading.Thread(target=_copy_output, args=(job, Layer(folder)), daemon=True)).start()
    try:
        enough_seen = folder / PROCESSES / ENOUGH_SEEN
        while (code := job.poll()) is None and not (asked_to_stop or enough_seen.exists() or server.has_waited()):
            time.sleep(_POLL_S)
        if enough_seen.exists():  # the launchers are waiting for their ranks, and are simply ended
            _linger(lambda: _measuring(folder) and not asked_to_stop)
            code, outlived = 0, []
        elif server.found:
            code, outlived = 0, []
        else:
            _linger(lambda: _unfinished(folder) and not asked_to_stop)
            outlived = [] if code is None else _unfinished(folder)
        failed = programs_that_failed(Layer(folder), {os.getpid(), *descendants(os.getpid())}, Path(cwd))
        _stop(folder)
    finally:
        kill_descendants(os.getpid())
        _collect_the_dead(job)
        copying.join(_LINGER_S)
    reports = [report_of(each, spec, folder) for each in read_captures(folder)]
    return JobExit(code, reports, job.pid, outlived, failed, server.found)


def clear_away(folder: Path) -> None:
    """What the job's processes and the worker needed to talk to each other."""
    for name in (PROCESSES, NO_CARD_FOLDER):
        shutil.rmtree(folder / name, ignore_errors=True)


def _prepare(spec: TrialSpec, settings: Settings, folder: Path) -> dict[str, str]:
    """Returns the job's environment."""
    native_folder, plug_in_folder = str(library_path("no_card").parents[1]), folder_of_backend(settings.backend)
    settings = replace(settings, native_folder=native_folder, plug_in_folder=plug_in_folder, own_python=sys.executable)
    if settings.every_rank:
        (shared := shared_by_ranks(folder, settings.ranks_before)).mkdir(parents=True, exist_ok=True)
        settings = replace(settings, mail_folder=str(shared.absolute()))
    settings.save(folder / PROCESSES)
    if spec.device.kind != "cuda":
        (folder / NO_CARD_FOLDER).mkdir()
        shutil.copyfile(library_path("no_card"), folder / NO_CARD_FOLDER / "libcuda.so.1")
    environment = followed(without_stand_ins(os.environ), str(folder)) | {"PYTHONUNBUFFERED": "1"}
    environment |= activated(spec.options_as(JobOptions).environment)
    if spec.guards_files:
        environment[BYTECODE_VARIABLE] = str(cache_folder().resolve() / "bytecode")
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        environment["UV_NO_SYNC"] = "1"  # what it installed would be held back
    if spec.device.kind == "virtual":  # this lists the real cards of this machine, not those of the job's
        environment.pop("CUDA_VISIBLE_DEVICES", None)
        if spec.device.count:
            environment["CUDA_VISIBLE_DEVICES"] = visible_cards(spec.device.count)
    if spec.shares_with_cupy:
        environment[CUPY_VARIABLE] = "1"
    return environment


def _copy_output(job: subprocess.Popen[bytes], layer: Layer) -> None:
    """To the log, without secrets. It goes a line at a time, so that none is cut in two."""
    assert job.stdout
    scrubber, pending = JobScrubber(layer), b""
    while data := os.read(job.stdout.fileno(), _LONGEST_LINE_BYTES):
        scrubber.catch_up()
        pending += data
        whole = len(pending) if len(pending) > _LONGEST_LINE_BYTES else max(map(pending.rfind, b"\r\n")) + 1
        _log(scrubber.data(pending[:whole]))
        pending = pending[whole:]
    _log(scrubber.data(pending))


def _log(data: bytes) -> None:
    with contextlib.suppress(OSError):  # on a full disk the job must not be left waiting for its pipe
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def _collect_the_dead(job: subprocess.Popen[bytes]) -> None:
    """Only then do their CPU time and peak RAM count as this process's children's."""
    job.poll()
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _unfinished(folder: Path) -> list[Capture]:
    running = descendants(os.getpid())
    return [report for report in read_captures(folder) if report.ended_s is None and report.pid in running]


def _measuring(folder: Path) -> list[Capture]:
    return [report for report in _unfinished(folder) if report.cuda_started_s is not None]


def _linger(is_worth_waiting: Callable[[], object]) -> None:
    deadline = time.monotonic() + _LINGER_S
    while is_worth_waiting() and time.monotonic() < deadline:
        time.sleep(_POLL_S)


def _stop(folder: Path) -> None:
    """Has each process that uses the card write its report. One may be unable to hear, so it is asked again."""
    deadline = time.monotonic() + _STOP_S
    while time.monotonic() < deadline:
        if not (measuring := _measuring(folder)):
            return
        for report in measuring:
            with contextlib.suppress(ProcessLookupError):
                os.kill(report.pid, STOP_SIGNAL)
        time.sleep(5 * _POLL_S)
