"""The job on a virtual card that it cannot fill: before the measured run for a plan, and after it for an OOM."""

from __future__ import annotations

import json
import shutil
import time
from dataclasses import replace
from pathlib import Path

from ...devices import discover
from ...devices.device import MOST_VIRTUAL_BYTES
from ..errors import BadInput
from ..records.files import INPUTS, LOG, RESULT, SPEC, TRACE, UNCAPPED
from ..records.options import JobOptions
from ..records.spec import AllocatorSpec, TrialSpec
from ..run import STOPPED_BY_USER, Ending, How, Purpose, Run
from .context import Context, Interrupted, Steps
from .ranks import run_ranks

_ARENA = AllocatorSpec("arena", "alloclab.allocators.arena.Arena", {})
_CACHING = AllocatorSpec("caching", "alloclab.allocators.caching.Caching", {})


def without_a_cap(spec: TrialSpec) -> TrialSpec:
    allocator, device = _ARENA, spec.device.unlimited()
    if spec.job:
        device = replace(device, half_tflops=spec.device.half_tflops)  # a cure's time is compared with this run's
        spec = spec.with_job(own_allocator=False, own_fraction=False)
        if "offload_weights" in spec.options_as(JobOptions).levers:
            spec = spec.with_job(capped_bytes=spec.budget_bytes or 0)
        if spec.allocator.name in ("caching", "expandable"):  # only PyTorch has private pools and CUDA graphs
            allocator = _CACHING
    return replace(spec.aside(trace=True), device=device, allocator=allocator, budget_bytes=MOST_VIRTUAL_BYTES)


def run_uncapped(context: Context) -> Steps[Run]:
    """Its files are in `folder / UNCAPPED`."""
    if why := discover.why_no_virtual(context.spec.torch_build):
        return Run(Ending(How.REFUSED, why), {}, purpose=Purpose.UNCAPPED)
    return (yield from run_shared(context.of(without_a_cap(context.spec), context.folder / UNCAPPED), Purpose.UNCAPPED))


def run_shared(context: Context, purpose: Purpose, deadline: float = 0) -> Steps[Run]:
    """Stages and trials of a sweep that ask for the same run get copies of one."""
    key, runs = json.dumps(context.spec.to_json()), context.shared_runs
    try:
        while key in runs and runs[key] is None:
            if time.monotonic() > context.progress.deadline:
                reason = f"stopped after timeout_s={context.spec.timeout_s}"
                return Run(Ending(How.TIMED_OUT, reason), {}, purpose=purpose)
            context.progress.phase = f"waiting for the {purpose}"
            yield
    except Interrupted:
        context.progress.interrupted = True
        return Run(STOPPED_BY_USER, {}, purpose=purpose)
    if earlier := runs.get(key):
        run, folder = earlier
        context.log(f"the {purpose} is taken from {folder}")
        _copy_files(folder, context.folder)
        return context.keep(run)

    runs[key] = None
    try:
        run = yield from run_ranks(context, purpose, deadline)
    except BadInput as error:  # the script's files cannot be protected here
        run = Run(Ending(How.REFUSED, str(error)), {}, purpose=purpose)
    finally:
        del runs[key]
    if run.ending.how not in (How.TIMED_OUT, How.REFUSED):  # another trial may have more time left
        runs[key] = run, context.folder
    return run


def _copy_files(source: Path, target: Path) -> None:
    if source == target:
        return
    target.mkdir(parents=True, exist_ok=True)
    for name in (SPEC, RESULT, LOG, TRACE, INPUTS):
        (target / name).unlink(missing_ok=True)
        if (source / name).exists():
            shutil.copyfile(source / name, target / name)
