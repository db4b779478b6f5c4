"""What one process of a user's job tells the worker that started the job."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ..traces.oom_record import OomRecord
from ..trials.records.files import write_json
from ..trials.records.result import Result

PROCESSES = ".alloclab-processes"  # a folder within a stage's
WANTED_CARD = "wanted-a-card"  # in it: a line for each process that was not followed and loaded the driver
ENOUGH_SEEN = "enough-seen"  # in it: a rank has made its last step, so the whole job is to end


@dataclass
class ProcessReport:
    """Written when the process imports torch, when it starts CUDA, and when it ends."""

    pid: int
    command: str
    cuda_started_s: float | None = None  # on the monotonic clock, which all processes share
    ended_s: float | None = None
    card: str = ""  # processes with the same one compete for memory
    result: Result = field(default_factory=Result)  # its figures, notes and doubts
    error: Result | None = None  # the status and reason of an error that it did not catch
    is_overlap: bool = False  # that error is the allocator's, and overturns whatever else happened
    ended_of_refusal: bool | None = None  # None for a library's own error, which may hide its cause
    last_oom: OomRecord | None = None  # if a request failed, and no later one succeeded

    @property
    def used_the_gpu(self) -> bool:
        return bool(self.result.get("peak_live_bytes") or self.last_oom)

    def trace_path(self, folder: Path) -> Path:
        return folder / PROCESSES / f"{self.pid}.zip"

    def save(self, folder: Path) -> None:
        write_json(folder / PROCESSES / f"{self.pid}.json", asdict(self))


def read_reports(folder: Path) -> list[ProcessReport]:
    return [ProcessReport(**json.loads(path.read_bytes())) for path in sorted((folder / PROCESSES).glob("[0-9]*.json"))]
