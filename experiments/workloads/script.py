"""An unchanged PyTorch script, run as `python script.py ARGS` would run it."""

from __future__ import annotations

import ast
import atexit
import hashlib
import os
import runpy
import shlex
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from ...devices.units import MIB
from ..errors import BadInput
from ..keys import Keys
from ..session import Session
from ..spec import TrialSpec

_MOST_SCRIPT_BYTES = 16 * MIB


def resolve(keys: Keys, spec: TrialSpec) -> TrialSpec:
    given = keys.text("workload.path", "the path of a Python script")
    path = Path(given).expanduser().absolute()
    try:
        with path.open("rb") as file:
            source = file.read(_MOST_SCRIPT_BYTES + 1)
        if len(source) > _MOST_SCRIPT_BYTES:
            raise BadInput(f"workload.path={given} is over the limit of 16 MiB for a script")
        tree = ast.parse(source, given)
    except OSError as error:
        raise BadInput(
            f"workload.path={given} cannot be read ({error.strerror}): it must be a Python script"
        ) from error
    except (SyntaxError, ValueError) as error:
        raise BadInput(f"workload.path={given} is not valid Python: {error}") from error
    arguments = keys.get("workload.args")
    try:
        arguments = list(map(str, arguments)) if isinstance(arguments, list) else shlex.split(str(arguments or ""))
    except ValueError as error:
        raise BadInput(f"workload.args cannot be split as a shell would: {error}") from error
    options = {"path": str(path), "args": arguments, "cwd": os.getcwd(), "sha256": hashlib.sha256(source).hexdigest()}
    if (cupy := keys.get("workload.cupy")) not in ("auto", True, False):
        raise keys.refuse("workload.cupy", "auto, true or false")
    return replace(spec, options=options | {"cupy": _imports_cupy(tree) if cupy == "auto" else cupy})


def _imports_cupy(tree: ast.AST) -> bool:
    names = [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    return any(name.partition(".")[0] in ("cupy", "cupyx") for name in names)


def run(spec: TrialSpec, session: Session) -> None:
    path = spec.options["path"]
    with session.measuring(foreign_code=True), ExitStack() as stack:
        from .script_guards import answer_snapshot_calls, keeping_checkpoints

        if session.allocator:
            answer_snapshot_calls(session)
        if not spec.real_numbers:
            stack.enter_context(keeping_checkpoints(session.result["notes"]))
        os.chdir(spec.options["cwd"])
        sys.argv = [path, *spec.options["args"]]
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
        stack.callback(atexit._run_exitfuncs)  # the trial process ends without them
        session.report("script")
        try:
            runpy.run_path(path, run_name="__main__")
        except SystemExit as exit_:
            if exit_.code:
                raise RuntimeError(f"the script exited with {exit_.code!r}") from exit_.__context__
        session.report("script", 1)
