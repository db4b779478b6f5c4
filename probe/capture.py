"""All that the probe records of one process: figures, events, and findings as codes with data."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from ..devices.whole_file import whole_file
from ..traces.events import Frame

PROGRESS = "progress.jsonl"  # in a stage's folder
PROCESSES = ".alloclab-processes"  # a folder there
WANTED_CARD = "wanted-a-card"  # in it: a line for each process that was not followed and loaded the driver
ENOUGH_SEEN = "enough-seen"  # in it: a rank has made its last step, so the whole job is to end

Finding = dict[str, Any]  # a `code`, and the data that its wording needs


class Refusal(Exception):
    """The job does what cannot be measured."""

    def __init__(self, code: str, **data: Any) -> None:
        super().__init__(code)
        self.finding: Finding = {"code": code, **data}


@dataclass
class Failure:
    """An error that the process did not catch."""

    kind: str  # the name of its class
    text: str
    line: str = ""  # the innermost of the user's own
    refusal: Finding | None = None
    oom_text: str | None = None  # of the out-of-memory error that it is, or came of
    of_refused_connection: bool | None = None  # None for a library's own error, which may hide its cause


@dataclass
class Recording:
    sites: list[list[Frame]]
    phases: list[tuple[int, str]]  # the event at which each begins
    labels: list[tuple[int, list[tuple[int, int]]]]  # an event, and the address and kind of blocks that are live there
    gaps: int
    start_blocks: list[tuple[int, tuple[int, int, int]]]  # as in EventLog
    events: bytes | bytearray

    def write(self, file: BinaryIO) -> None:
        """A line of JSON, and then the events."""
        file.write(json.dumps(vars(self) | {"events": None}).encode() + b"\n")
        file.write(self.events)

    @classmethod
    def read(cls, file: BinaryIO) -> Recording:
        return cls(**json.loads(file.readline()) | {"events": file.read()})


@dataclass
class Capture:
    """A job's process saves it when it imports torch, when it starts CUDA, and when it ends."""

    pid: int = 0
    command: str = ""
    cuda_started_s: float | None = None  # on the monotonic clock, which all processes share
    ended_s: float | None = None
    card: str = ""  # the name of its fullest
    card_peaks: dict[str, int] = field(default_factory=dict)  # by name. Processes with the same card compete for it
    phase: str = "start"
    was_stopped: bool = False  # it did not come to its own end
    was_terminated: bool = False  # by SIGTERM
    last_guess: str = ""  # the last line of the user's that read a placeholder
    last_read_by_library: str = ""  # the user's line under which a library read one, if no tensor was made since
    figures: dict[str, Any] = field(default_factory=dict)  # by the names of a result's fields
    guesses: list[tuple[str, str, int]] = field(default_factory=list)  # a line, what it decided, and the peak till then
    ranks_to_run: list[int] | None = None  # those that may differ from this one, if it knows
    nccl_bytes: int = 0
    luck: dict[str, Any] | None = None  # a batch or a draw of our choosing, if the job then failed or ran out
    findings: list[Finding] = field(default_factory=list)
    failure: Failure | None = None
    last_oom: dict[str, Any] | None = None  # the allocator's figures at the latest request that failed
    ooms_raised: int = 0  # that reached Python; PyTorch's own code catches others
    card_bytes: int | None = None  # that the allocator could have had
    others_bytes: int = 0  # that the job's other processes held of a virtual card
    fallbacks: list[tuple[int, int]] = field(default_factory=list)  # as in a trace

    def found(self, code: str, **data: Any) -> None:
        if (finding := {"code": code, **data}) not in self.findings:
            self.findings.append(finding)

    def has_found(self, code: str) -> bool:
        return any(finding["code"] == code for finding in self.findings)

    def recording_path(self, folder: Path) -> Path:
        return folder / PROCESSES / f"{self.pid}.events"

    def save(self, folder: Path) -> None:
        with whole_file(folder / PROCESSES / f"{self.pid}.json") as partial:
            partial.write_text(json.dumps(self, default=vars))


def read_captures(folder: Path) -> list[Capture]:
    captures = []
    for path in sorted((folder / PROCESSES).glob("[0-9]*.json")):
        data = json.loads(path.read_bytes())
        captures.append(Capture(**data | {"failure": data["failure"] and Failure(**data["failure"])}))
    return captures
