"""A workload's own part of a spec. That of a user's job is here, since the rehearsal and the stages read it too."""

from __future__ import annotations

import os
import shutil
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Options:
    """Alone, the options of a spec that is not resolved yet."""


@dataclass(frozen=True)
class Environment:
    """The Python environment that a job starts in. With no fields given, alloclab's own."""

    folder: str = ""
    activate: bool = True  # False if the user's own PATH and command already lead there
    python: str = ""
    torch_build: tuple[str, str | None] | None = None  # torch's version, and its CUDA's
    why_own: str = ""  # the user's was passed over
    is_doubtful: bool = False  # though it has a torch, with which the job may need other memory


@dataclass(frozen=True)
class JobOptions(Options):
    path: str  # of the script; for a command, of the first Python file in it, if any
    args: list[str] = field(default_factory=list)
    cwd: str = "."
    cupy: bool = False  # CuPy shares the allocator
    files: Literal["safe", "direct"] = "safe"
    network: Literal["read", "direct"] = "read"
    own_allocator: bool = False  # no key chose one, so the job's PYTORCH_CUDA_ALLOC_CONF does
    own_fraction: bool = False  # no key set a budget, so the job's memory fraction does
    command: list[str] = field(default_factory=list)  # given after --, with its program's whole path
    steps: int | None = None  # optimizer steps after which it is stopped; None runs it to its end
    whole_job: bool = False  # instead of `steps`: its loops leap to their ends
    worst_luck: bool = True  # in its batches and draws. False in a second run, if it did not get through on those
    rank: int = 0  # of a distributed job on the virtual GPU: the one that runs
    every_rank: bool = False  # those that may differ from it run after it
    ranks_before: list[int] = field(default_factory=list)  # set for such a one: those that have run
    sees_first_ranks_files: bool = False  # set for such a one that failed without them
    environment: Environment = Environment()
    levers: list[str] = field(default_factory=list)  # changes made from outside, to show what an edit would give
    capped_bytes: int = 0  # set in an uncapped run with offload_weights: the budget that it is for
    other_side_but: list[str] | None = None  # set in a second run: the lines whose placeholders stay as they were
    answered_otherwise: list[str] = field(default_factory=list)  # the lines where it failed on its placeholder

    @property
    def argv(self) -> list[str]:
        return self.command or ["python", self.path, *self.args]

    @property
    def as_typed(self) -> list[str]:
        """Without the folder of a program that is on the PATH."""
        program, *arguments = self.argv
        return [name if shutil.which(name := os.path.basename(program)) == program else program, *arguments]
