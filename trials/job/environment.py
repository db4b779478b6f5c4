"""Finds the Python environment that a user's job runs in."""

from __future__ import annotations

import functools
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from ...devices.torch_build import OLDEST_TORCH, Build, release_of, why_it_cannot_host
from ..errors import BadInput
from ..records.options import Environment
from .slurm import SUBMITTING

_PYTHON = re.compile(r"python[\d.]*")
_OLDEST_PYTHON = (3, 10)
_ANSWER_S = 60
# Any Python 3 can run this. It imports neither torch nor anything from the working folder.
_QUESTION = """
import sys; sys.path[:] = [each for each in sys.path if each]
import importlib.util, json, os, runpy
torch = importlib.util.find_spec("torch")
values = torch and torch.origin and runpy.run_path(os.path.join(os.path.dirname(torch.origin), "version.py"))
print(json.dumps([sys.prefix, sys.version_info[:3], values and [values["__version__"], values["cuda"]]]))
"""


def is_python(program: str) -> bool:
    return bool(_PYTHON.fullmatch(os.path.basename(program)))


@dataclass(frozen=True)
class _Python:
    program: str
    prefix: str
    version: tuple[int, ...]
    torch: Build | None

    def why_unusable(self, device_kind: str) -> str | None:
        if not self.torch:
            return f"{self.program} has no torch"
        if self.version < _OLDEST_PYTHON:
            return f"{self.program} is Python {self.version[0]}.{self.version[1]}, and alloclab needs 3.10 or later"
        if device_kind == "cpu" and release_of(self.torch[0]) >= OLDEST_TORCH:
            return None
        why = why_it_cannot_host(self.torch)
        return why and f"in {self.prefix}, {why}"

    def as_environment(self, *, activate: bool) -> Environment:
        return Environment(self.prefix, activate, ".".join(map(str, self.version)), self.torch)


@functools.cache
def _ask(program: str, _python_path: str | None) -> _Python:
    try:
        asked = subprocess.run(
            [program, "-B", "-c", _QUESTION],
            capture_output=True,
            text=True,
            timeout=_ANSWER_S,
            check=True,
            stdin=subprocess.DEVNULL,
        )
        prefix, version, torch = json.loads(asked.stdout.strip().rpartition("\n")[2])
    except (OSError, subprocess.SubprocessError, ValueError) as error:
        why = (getattr(error, "stderr", None) or str(error)).strip().rpartition("\n")[2]
        raise BadInput(f"{program} does not run ({why}): repair it, or give workload.environment=own") from error
    return _Python(program, prefix, tuple(version), tuple(torch) if torch else None)


def _python_in(folders: str) -> _Python | None:
    program = shutil.which("python", path=folders) or shutil.which("python3", path=folders)
    return _ask(os.path.abspath(program), os.environ.get("PYTHONPATH")) if program else None


def program_at(command: list[str]) -> int:
    """The index of the first word that is not `env` or one of its assignments."""
    return next((index for index, word in enumerate(command) if word != "env" and "=" not in word), 0)


def _uvs_environment(command: list[str]) -> Path | None:
    """That of the project in which `uv run` would start."""
    if [os.path.basename(command[0]), *command[1:2]] != ["uv", "run"]:
        return None
    if "--active" in command and "VIRTUAL_ENV" in os.environ:
        return Path(os.environ["VIRTUAL_ENV"])
    given = re.search(r"\0--(?:project|directory)[\0=]([^\0]+)", "\0".join(command))
    start = Path(given[1] if given else ".").absolute()
    name = os.environ.get("UV_PROJECT_ENVIRONMENT", ".venv")
    projects = [folder for folder in (start, *start.parents) if (folder / "pyproject.toml").is_file()]
    if found := next((folder / name for folder in (*projects, start) if (folder / name).is_dir()), None):
        return found
    if projects:
        raise BadInput(
            f"{projects[0] / name} does not exist yet, and a rehearsal installs nothing: run `uv sync` first"
        )
    return None


def _python_of(command: list[str]) -> _Python | None:
    """The one that the user's shell would come to."""
    if folder := _uvs_environment(command):
        return _python_in(str(folder / "bin"))
    if program := shutil.which(command[0]):
        if is_python(program):
            return _ask(os.path.abspath(program), os.environ.get("PYTHONPATH"))
        with open(program, "rb") as file:  # torchrun and its like name their Python
            named = re.match(rb"#!(?:/bin/sh\n'''exec' )?[\"']?(/[^\n\"']*/python[\d.]*)\b", file.read(4096))
        if named:
            return _ask(os.fsdecode(named[1]), os.environ.get("PYTHONPATH"))
    return _python_in(os.environ.get("PATH", os.defpath))


def find_environment(choice: str, command: list[str], device_kind: str) -> Environment:
    """`choice` is the value of workload.environment."""
    command = command[program_at(command) :]
    if choice == "own":
        return Environment()
    if choice != "auto":
        if not (python := _python_in(str(Path(choice).expanduser().absolute() / "bin"))):
            raise BadInput(f"workload.environment={choice} must be auto, own, or a folder that has bin/python")
        if why := python.why_unusable(device_kind):
            raise BadInput(f"workload.environment={choice}: {why}")
        return python.as_environment(activate=True)
    if not (python := _python_of(command)):
        return Environment(why_own="there is no python on the PATH")
    if why := python.why_unusable(device_kind):
        return (
            Environment() if python.prefix == sys.prefix else Environment(why_own=why, is_doubtful=bool(python.torch))
        )
    found = python.as_environment(activate=False)
    return found if command[0] in SUBMITTING or shutil.which(command[0]) else replace(found, activate=True)


def _bin_of(environment: Environment) -> str:
    return os.path.join(environment.folder, "bin") if environment.folder else os.path.dirname(sys.executable)


def activated(environment: Environment) -> dict[str, str]:
    """The variables that lead a job to it."""
    if not environment.activate:
        return {}
    first, folders, folder = _bin_of(environment), os.get_exec_path(), environment.folder or sys.prefix
    kind = "CONDA_PREFIX" if os.path.isdir(os.path.join(folder, "conda-meta")) else "VIRTUAL_ENV"
    path = os.pathsep.join(folders if folders[0] == first else [first, *folders])
    return {"PATH": path, kind: folder, "UV_PROJECT_ENVIRONMENT": folder, "UV_NO_SYNC": "1"}


def in_environment(command: list[str], environment: Environment) -> list[str]:
    """The command, with the whole path of the program that it starts there."""
    command, at = list(command), program_at(command)
    name = os.path.basename(command[at])
    if environment.activate and is_python(name):
        command[at] = os.path.join(_bin_of(environment), "python") if environment.folder else sys.executable
    elif environment.why_own and Path(command[at]).parent.name == "bin":  # a launcher of the one that was passed over
        is_theirs = (Path(command[at]).parent / "python").exists()
        command[at] = (is_theirs and shutil.which(name, path=_bin_of(environment))) or command[at]
    if not (program := shutil.which(command[0], path=activated(environment).get("PATH"))):
        raise BadInput(f"the command's program, {command[0]}, was not found")
    return [os.path.abspath(program), *command[1:]]
