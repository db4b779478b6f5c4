"""The user's own job, unchanged: a command, or a script that is run as `python script.py ARGS` would run it."""

from __future__ import annotations

import os
import re
import shlex
from dataclasses import replace
from pathlib import Path

from ...allocators.offsets import FromColumns
from ...allocators.planned import Planned
from ...probe import notebook
from ...probe.capture import PROCESSES
from ...probe.settings import Settings
from ..cures.key import levers_of
from ..errors import BadInput, Unsupported
from ..job.environment import find_environment, in_environment, program_at
from ..job.slurm import SUBMITTING
from ..job.supervisor import clear_away, supervise
from ..job.whole_run import run_of_job
from ..keys import PLACEHOLDER, Keys, filled
from ..records.options import Environment, JobOptions
from ..records.secrets import revealed
from ..records.spec import TrialSpec
from ..rehearsal.rehearsal import is_protected
from ..run import Run
from ..worker.session import Session
from ..worker.supply_plan import supply_plan
from . import Workload

_IMPORTS_CUPY = re.compile(rb"^\s*(from +|import +([\w. ]+, *)*)cupyx?\b", re.MULTILINE)
_MOST_RANKS = 1 << 20
_COMMAND_STEPS = 3  # the optimizer's state appears in the first step, and meets activations in the second


def _environment_of(keys: Keys) -> Environment:
    """It decides which devices can be used, so it is found before the device is."""
    choice = "auto" if keys.get("workload.environment") is None else str(keys.get("workload.environment"))
    return find_environment(choice, _words(keys.get("workload.command") or ["python"]), keys.get("device.kind"))


def resolve(keys: Keys, spec: TrialSpec) -> TrialSpec:
    given, environment = keys.get("workload.command"), _environment_of(keys)
    if given:
        command = in_environment(_words(_with_value(keys, given)), environment)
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
    files, rank = keys.choice("workload.files", ("safe", "direct")), keys.whole_or_auto("rank", 0, _MOST_RANKS - 1)
    options = JobOptions(
        path=str(path or ""),
        args=arguments,
        cwd=os.getcwd(),
        cupy=bool(path and _IMPORTS_CUPY.search(path.read_bytes())) if cupy == "auto" else bool(cupy),
        files=files,
        network=keys.choice("workload.network", ("read", "direct")),
        own_allocator=spec.allocator.name == "caching" and not _names_allocator(keys, spec),
        own_fraction=has_whole_card and "budget" not in keys.given and "utilization" not in keys.given,
        command=command,
        environment=environment,
        levers=levers_of(keys, spec),
        steps=_steps(keys, is_command=bool(command)),
        whole_job=bool(command) and keys.get("steps") == "auto" and not spec.real_numbers and files == "safe",
        rank=rank or 0,
        every_rank=rank is None and spec.device.kind == "virtual",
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


def _words(words: list[str]) -> list[str]:
    """A command may begin as it would in a shell, or with the script or the notebook itself."""
    if words[at := program_at(words)].endswith(notebook.SUFFIX):
        if words[at + 1 :]:
            raise BadInput(f"a notebook takes no arguments: give it variables, as in BATCH=8 {words[at]}")
        words = [*words[:at], "python", "-m", notebook.__name__, _checked_notebook(words[at])]
    if words[0].endswith(".py") and os.path.isfile(words[0]):
        return ["python", *words]
    if (name := os.path.basename(words[0])) in SUBMITTING:  # on the job's own PATH it is a stand-in
        return ["env", name, *words[1:]]
    return ["env", *words] if "=" in words[0] else words


def _checked_notebook(name: str) -> str:
    try:
        notebook.read_cells(Path(name))
    except (OSError, ValueError) as error:
        raise BadInput(f"{name} cannot be run: {getattr(error, 'strerror', error)}") from error
    return name


def _steps(keys: Keys, *, is_command: bool) -> int | None:
    if keys.get("steps") is None:
        return None
    steps = keys.whole_or_auto("steps", 1, 10**9)
    return _COMMAND_STEPS if steps is None and is_command else steps


def _names_allocator(keys: Keys, spec: TrialSpec) -> bool:
    has_options = any(value is not None for value in spec.allocator.options.values())
    return has_options or any(key.partition(".")[0] == "allocator" for key in keys.given)


def run(spec: TrialSpec, session: Session) -> Run:
    if (spec.guards_files or spec.guards_network) and not is_protected():
        raise Unsupported("the library that protects your files did not load, so the script was not run")
    try:
        revealed(spec.options_as(JobOptions).argv)
    except BadInput as error:
        raise Unsupported(str(error)) from error
    settings = spec.probe_settings()
    clear_away(session.folder)
    (session.folder / PROCESSES).mkdir()
    if spec.device.kind != "cpu":
        settings = _with_plan(settings, spec, session)
    session.report("script")
    options = spec.options_as(JobOptions)
    command = options.command or in_environment(["python", options.path, *options.args], options.environment)
    whole = run_of_job(supervise(command, spec, settings, session.folder), spec, session.folder, session.figures)
    clear_away(session.folder)
    return whole


def _with_plan(settings: Settings, spec: TrialSpec, session: Session) -> Settings:
    allocator = spec.allocator.create()
    if not isinstance(allocator, Planned):
        return settings
    session.report("plan")
    session.figures.update(supply_plan(allocator, spec, session.folder))
    session.figures["plan_bytes"] = allocator.details()["plan_bytes"]
    (file := session.folder / PROCESSES / "plan").write_bytes(allocator.columns())
    backend = f"{FromColumns.__module__}.{FromColumns.__name__}"
    return replace(settings, backend=backend, allocator_options={"file": str(file)})


WORKLOAD = Workload(JobOptions, resolve, run, torch_build=lambda keys: _environment_of(keys).torch_build)
