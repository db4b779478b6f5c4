"""A job that fits its card may still not fit its machine's RAM."""

from __future__ import annotations

from dataclasses import replace

from ...devices.units import GIB, format_bytes
from ...traces.oom_record import OomRecord
from ..findings.outside import HostNearlyFull
from ..run import Ending, How, Run
from .one_run import status_of

_NEARLY_FULL = 0.85  # the estimate lacks the operating system
_CUDA_BYTES = GIB  # and what the driver and the loaded kernels take in each rank


def within_host_memory(run: Run, limit_bytes: int | None) -> Run:
    host_bytes = run.figures.get("host_bytes", 0)
    if limit_bytes is None or status_of(run) != "ok":
        return run
    if host_bytes <= min(_NEARLY_FULL * limit_bytes, limit_bytes - _CUDA_BYTES * run.figures.get("machine_ranks", 1)):
        return run
    if host_bytes <= limit_bytes:
        return run.with_findings(HostNearlyFull(host_bytes, limit_bytes))
    ranks = f" for its {run.figures['machine_ranks']} ranks" if "machine_ranks" in run.figures else ""
    cause = (
        f"the card has room, but a machine needs an estimated {format_bytes(host_bytes)} of RAM{ranks}, and "
        f"host_memory is {format_bytes(limit_bytes)}"
    )
    return replace(run, ending=Ending(How.OUT_OF_MEMORY, cause, OomRecord(verdict="host", cause=cause)))
