"""The user's own job, unchanged: a command, or a script that is run as `python script.py ARGS` would run it."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from ..errors import BadInput, Unsupported
from ..job.outcome import conclude
from ..job.supervisor import clear_away, job_path, supervise
from ..keys import PLACEHOLDER, Keys, filled
from ..records.options import ScriptOptions
from ..records.secrets import revealed
from ..records.spec import TrialSpec
from ..rehearsal.rehearsal import is_protected
from ..worker.session import Session
from ..worker.supply_plan import supply_plan

_IMPORTS_CUPY = re.compile(rb"^\s*(from +|import +([\w. ]+, *)*)cupyx?\b", re.MULTILINE)
_MOST_RANKS = 1 << 20
_COMMAND_STEPS = 3  # the optimizer's state appears in the first step, and meets activations in the second


def resolve(keys: Keys, spec: TrialSpec) -> TrialSpec:
    given = keys.get("workload.command")
    if given:
        command = _command(_with_value(keys, given))
        path = next((Path(each).absolute() for each in command[1:] if each.endswith(".py")), None)
        path, arguments = path if path and path.is_file() else None, command[1:]
    else:
        name = keys.text("workload.path", "the path of a Python script, unless a command follows --")
        command, path, arguments = [], Path(name).expanduser().absolute(), _with_value(keys, _arguments(keys))
        if not (path.is_file() and os.access(path, os.R_OK)):
            raise BadInput(f"workload.path={name} cannot be read: it must be a Python script")
    revealed(arguments)  # a pasted command may name a secret that this shell does not have
    if (cupy := keys.get("workload.cupy")) not in ("auto", True, False):
        raise keys.refuse("workload.cupy", "auto, true or false")
    has_whole_card = spec.budget_bytes == spec.device.total_bytes
    options = ScriptOptions(
        path=str(path or ""),
        args=arguments,
        cwd=os.getcwd(),
        cupy=bool(path and _IMPORTS_CUPY.search(path.read_bytes())) if cupy == "auto" else bool(cupy),
        files=keys.choice("workload.files", ("safe", "direct")),
        network=keys.choice("workload.network", ("read", "direct")),
        own_allocator=spec.allocator.name == "caching" and not _names_allocator(keys, spec),
        own_fraction=has_whole_card and "budget" not in keys.given and "utilization" not in keys.given,
        command=command,
        steps=_steps(keys, is_command=bool(command)),
        rank=keys.whole("rank", 0, _MOST_RANKS - 1),
    )
    return replace(spec, options=options)


def _arguments(keys: Keys) -> list[str]:
    arguments = keys.get("workload.args")
    try:
        return list(map(str, arguments)) if isinstance(arguments, list) else shlex.split(str(arguments or ""))
    except ValueError as error:
        raise BadInput(f"workload.args cannot be split as a shell would: {error}") from error


def _with_value(keys: Keys, arguments: list[str]) -> list[str]:
    value, has_place = keys.get("value"), any(PLACEHOLDER in argument for argument in arguments)
    if value is None and has_place and keys.get("workload.command"):
        raise BadInput("the command has {} in it: give value=, sweep it with -m value=A,B, or use `fit`")
    if value is not None and not has_place:
        raise BadInput(f"value={value} stands for {{}} in the job's command, which has none")
    return arguments if value is None else filled(arguments, value)


def _command(words: list[str]) -> list[str]:
    """With its program's whole path. `python` and `torchrun` are those beside alloclab, activated or not."""
    if words[0].endswith(".py") and os.path.isfile(words[0]):
        return [sys.executable, *words]
    if "=" in words[0]:
        return _command(["env", *words])
    if not (program := shutil.which(words[0], path=job_path())):
        raise BadInput(f"the command's program, {words[0]}, was not found")
    return [os.path.abspath(program), *words[1:]]


def _steps(keys: Keys, *, is_command: bool) -> int | None:
    if keys.get("steps") is None:
        return None
    steps = keys.whole_or_auto("steps", 1, 10**9)
    return _COMMAND_STEPS if steps is None and is_command else steps


def _names_allocator(keys: Keys, spec: TrialSpec) -> bool:
    has_options = any(value is not None for value in spec.allocator.options.values())
    return has_options or any(key.partition(".")[0] == "allocator" for key in keys.given)


def run(spec: TrialSpec, session: Session) -> None:
    if (spec.guards_files or spec.guards_network) and not is_protected():
        raise Unsupported("the library that protects your files did not load, so the script was not run")
    try:
        revealed(spec.options_as(ScriptOptions).argv)
    except BadInput as error:
        raise Unsupported(str(error)) from error
    if spec.device.kind != "cpu":
        allocator = spec.allocator.create()
        session.check(allocator)
        session.report("plan")
        session.result.update(supply_plan(allocator, spec, session.folder))
    session.report("script")
    options = spec.options_as(ScriptOptions)
    ending = supervise(options.argv, spec, session.folder)
    session.outcome = conclude(ending, spec, session.folder, session.result)
    clear_away(session.folder)
