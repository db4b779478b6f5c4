"""The commands of a job that failed without ending it, as in a shell script that has no `set -e`."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..records.secrets import hidden_within
from ..rehearsal.layer import Layer
from .environment import is_python

_SHELL = re.compile(r"(ba|da|z|k)?sh")
_LONGEST_COMMAND = 200
# A shell starts nothing for these, so only its message shows them. /bin/sh is a library that looks for a tool.
_NOT_STARTED = re.compile(
    rb"^(?!/bin/sh:)\S+: (?:line )?\d+: (\S+): (?:(?:command )?not found|No such file or directory|Permission denied)$",
    re.MULTILINE,
)


@dataclass
class Program:
    pid: int
    words: list[str]
    parent: Program | None
    exit_code: int | None = None  # None if it was killed, or still runs

    @property
    def is_python(self) -> bool:
        return is_python(self.words[0])

    def is_a_stage(self, cwd: Path) -> bool:
        """Python, a limit on its time, or a program of the user's own. A tool such as grep fails to say no."""
        if self.is_python or os.path.basename(self.words[0]) == "timeout":
            return True
        is_script = _SHELL.fullmatch(os.path.basename(self.words[0])) and len(self.words) > 1
        file = self.words[1] if is_script else self.words[0] if "/" in self.words[0] else ""
        parts = Path(os.path.relpath(cwd / file, cwd)).parts
        is_installed = any(part.startswith(".") or part == "bin" for part in parts)  # elsewhere, or in an environment
        return os.path.isfile(cwd / file) and not is_installed

    def __str__(self) -> str:
        program = os.path.basename(self.words[0]) if os.path.isabs(self.words[0]) else self.words[0]
        return " ".join(hidden_within(shlex.join([program, *self.words[1:]])).split())[:_LONGEST_COMMAND]


def programs_that_failed(layer: Layer, running: Collection[int], cwd: Path) -> list[Program]:
    """Python kills its own helpers as a matter of course. A command that succeeded on another try is left out too."""
    programs: list[Program] = []
    by_pid: dict[int, Program] = {}
    for entry in os.fsdecode((layer.root / "programs").read_bytes()).split("\0")[:-1]:
        event, pid, number, *words = entry.split(" ", 3)
        if event == "start":
            if replaced := by_pid.get(int(pid)):  # by exec, unless it had ended
                replaced.exit_code = replaced.exit_code or 0
            by_pid[int(pid)] = Program(int(pid), words[0].split("\x1f"), by_pid.get(int(number)))
            programs.append(by_pid[int(pid)])
        elif (program := by_pid.get(int(pid))) and program.exit_code is None:
            program.exit_code = int(number)

    def has_failed(program: Program) -> bool:
        if program.exit_code is not None:
            return program.exit_code != 0
        return program.pid not in running and not (program.parent and program.parent.is_python)

    last_tries = {tuple(program.words): program for program in programs}
    return [program for program in last_tries.values() if has_failed(program) and program.is_a_stage(cwd)]


def commands_not_started(log: Path) -> Iterator[str]:
    with log.open("rb") as file:
        for line in file:
            if found := _NOT_STARTED.match(line):
                yield os.fsdecode(found[1])[:_LONGEST_COMMAND]
