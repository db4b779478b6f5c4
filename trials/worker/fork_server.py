"""A process that imports torch and transformers once, and forks a new process for each worker on the virtual GPU.

Those imports are most of a short trial. The server never starts CUDA and runs nothing, so no trial inherits anything
from another. It serves one trial at a time: a request comes on its standard input, and it answers with the trial's
process id and then its exit code.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import sys
from pathlib import Path

from ..child import PARENT_VARIABLE, die_with_parent, kill_group, module_command
from ..records.files import LOG, SPEC


def _import(*, transformers: bool) -> bool:
    """Whether it worked. A replay needs torch alone."""
    from ...allocators.caching import set_torch_options
    from ...devices.virtual import load_library
    from ..imports import import_transformers, without_collection

    with contextlib.suppress(Exception), without_collection():  # the trial will meet the same error, and report it
        load_library()
        if "torch" not in sys.modules:
            set_torch_options("")
        importlib.import_module("torch")
        importlib.import_module(f"{__package__}.main")
        if transformers:
            import_transformers()
        return True
    return False


def _become_trial(folder: str, directory: str, imported: bool) -> None:
    os.setsid()
    os.chdir(directory)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for stream in (1, 2):
        os.dup2(os.open(Path(folder, LOG), os.O_WRONLY | os.O_APPEND), stream)
    if not imported or sys.modules["torch"].cuda._is_in_bad_fork():  # some import has asked CUDA a question
        os.execv(sys.executable, [*module_command("worker.main"), folder])
    from .main import main

    main(folder)


def _serve() -> None:
    die_with_parent()
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever an import prints is not an answer
    os.environ[PARENT_VARIABLE] = str(os.getpid())
    for request in sys.stdin:
        folder, directory = json.loads(request)
        imported = _import(transformers=json.loads(Path(folder, SPEC).read_bytes())["generation"] is not None)
        if (pid := os.fork()) == 0:
            answers.close()
            _become_trial(folder, directory, imported)
        print(pid, file=answers)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        kill_group(pid)
        print(code, file=answers)


if __name__ == "__main__":
    _serve()
