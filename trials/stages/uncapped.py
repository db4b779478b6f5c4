"""The job on a virtual card that it cannot fill. Before the measured run that is a dry run, and after it a rerun."""

from __future__ import annotations

import json
import shutil
import time
from dataclasses import replace
from pathlib import Path

from ...devices import discover
from ...devices.device import MOST_VIRTUAL_BYTES
from ..errors import BadInput
from ..records.files import INPUTS, LOG, RESULT, SPEC, TRACE, UNCAPPED, read_result
from ..records.options import ScriptOptions
from ..records.result import Result
from ..records.spec import INTERRUPTED, AllocatorSpec, TrialSpec
from .context import Context, Interrupted, Steps
from .ranks import run_ranks

_ARENA = AllocatorSpec("arena", "alloclab.allocators.arena.Arena", {})
_CACHING = AllocatorSpec("caching", "alloclab.allocators.caching.Caching", {})


def uncapped_twin(spec: TrialSpec) -> TrialSpec:
    """The same job, shapes only, on a virtual card that it cannot fill."""
    generation = spec.generation and replace(spec.generation, pretrained=False, prompt=None, warmup=1, repeats=0)
    options, allocator, device = spec.options, _ARENA, spec.device.unlimited()
    if isinstance(options, ScriptOptions):
        device = replace(device, half_tflops=spec.device.half_tflops)  # a cure's time is compared with this run's
        options = replace(options, own_allocator=False, own_fraction=False)
        if spec.allocator.name in ("caching", "expandable"):  # only PyTorch has private pools and CUDA graphs
            allocator = _CACHING
    return replace(
        spec,
        device=device,
        allocator=allocator,
        budget_bytes=MOST_VIRTUAL_BYTES,
        options=options,
        generation=generation,
        trace=True,
        min_budget=False,
        rerun_uncapped=False,
        notes=[],
        measured=False,
    )


def run_uncapped(context: Context, stage: str) -> Steps[Result]:
    """Runs the twin, unless this trial or another of its sweep has. Its files are in `folder / UNCAPPED`."""
    if why := discover.why_no_virtual(context.spec.torch_build):
        return {"status": "unsupported", "reason": why}
    return (yield from run_shared(context, uncapped_twin(context.spec), context.folder / UNCAPPED, stage))


def run_shared(context: Context, twin: TrialSpec, folder: Path, stage: str, deadline: float = 0) -> Steps[Result]:
    """Trials of a sweep that ask for the same run get copies of one."""
    key, runs = json.dumps(twin.to_json()), context.uncapped_runs
    try:
        while key in runs and runs[key] is None:
            if time.monotonic() > context.deadline:
                return {"status": "timeout", "reason": f"stopped after timeout_s={twin.timeout_s}"}
            context.phase = f"waiting for the {stage}"
            yield
    except Interrupted:
        context.interrupted = True
        return {"status": "failed", "reason": INTERRUPTED}
    if (earlier := runs.get(key)) and (result := read_result(earlier)):
        _copy_run(earlier, folder)
        return result

    runs[key] = None
    try:
        result = yield from run_ranks(context, twin, folder, stage, deadline)
    except BadInput as error:  # the script's files cannot be protected here
        result = Result(status="unsupported", reason=str(error))
    finally:
        del runs[key]
    if result["status"] not in ("timeout", "unsupported"):  # another trial may have more time left
        runs[key] = folder
    return result


def _copy_run(source: Path, target: Path) -> None:
    if source == target:
        return
    target.mkdir(parents=True, exist_ok=True)
    for name in (SPEC, RESULT, LOG, TRACE, INPUTS):
        (target / name).unlink(missing_ok=True)
        if (source / name).exists():
            shutil.copyfile(source / name, target / name)
