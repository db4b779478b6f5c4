"""Checks the rules on the allocator and device of a spec, and prints a line of JSON for each: rule, status, reason.

Each rule runs in a process of its own, forked before CUDA starts, so that a crash or a hang is that rule's alone.
"""

from __future__ import annotations

import faulthandler
import json
import os
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from ...allocators import AllocatorError
from ...allocators.caching import set_torch_options
from ...devices.units import GIB
from ...devices.virtual import VirtualGPU, load_library
from ..child import PARENT_VARIABLE, describe_exit, die_with_parent
from ..imports import without_collection
from ..records.files import LOG, RESULT, read_json, write_json
from ..records.spec import TrialSpec, read_spec

if TYPE_CHECKING:
    from .rules import Rule

BUDGET_BYTES = 3 * GIB
_LOG_LINES, _FRAMES = 8, 3  # that are shown of a crash


def _check(rule: Rule, spec: TrialSpec) -> tuple[str, str]:
    from .rules import Broken, Subject

    gpu = VirtualGPU(spec.device, real_numbers=True) if spec.device.kind == "virtual" else None
    if rule.needs_virtual_gpu and not gpu:
        return "skipped", "only the virtual GPU can see the order of streams"
    try:
        (allocator := spec.allocator.create()).start(spec.device, BUDGET_BYTES)
    except AllocatorError as error:
        return "unsupported", str(error)
    try:
        rule.check(Subject(allocator, BUDGET_BYTES, gpu))
    except Broken as error:
        return "failed", str(error)
    except Exception as error:
        return "failed", f"{type(error).__name__}: {error}".partition("\n")[0]
    return "ok", ""


def _become_check(rule: Rule, spec: TrialSpec, folder: Path) -> NoReturn:
    try:
        die_with_parent()
        log = os.open(folder / LOG, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        for stream in (1, 2):
            os.dup2(log, stream)
        faulthandler.enable()
        faulthandler.dump_traceback_later(spec.timeout_s, exit=True)  # it works even while the GIL is stuck
        write_json(folder / RESULT, _check(rule, spec))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _check_apart(rule: Rule, spec: TrialSpec, folder: Path) -> tuple[str, str]:
    (folder / RESULT).unlink(missing_ok=True)
    if (pid := os.fork()) == 0:
        _become_check(rule, spec, folder)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if (folder / RESULT).exists():
        return read_json(folder / RESULT)
    log = (folder / LOG).read_text(errors="replace")
    if "Timeout (" in log:
        return "failed", f"it had not ended after timeout_s={spec.timeout_s}"
    printed, _, stacks = log.partition("Fatal Python error")
    innermost = [line.strip() for line in stacks.partition("Current thread")[2].splitlines()[1 : _FRAMES + 1]]
    return "failed", "\n".join([f"its process {describe_exit(code)}", *printed.splitlines()[-_LOG_LINES:], *innermost])


def main(folder: Path) -> None:
    die_with_parent()
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever an import prints is not an answer
    os.environ[PARENT_VARIABLE] = str(os.getpid())
    spec = read_spec(folder)
    if spec.device.kind == "virtual":
        load_library()
    set_torch_options(spec.allocator.create().torch_options())
    with without_collection():
        from .rules import RULES
    for rule in RULES:
        print(json.dumps([rule.text, *_check_apart(rule, spec, folder)]), file=answers)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
