"""The cheapest allocator or cap that finishes a job, found by replaying its uncapped trace."""

from __future__ import annotations

import math
import os
import shlex
from dataclasses import dataclass, replace

from ...devices.device import GROWTH_BYTES
from ...devices.units import MIB, format_bytes
from ..conclusion import status_of
from ..conclusion.one_run import unfinished
from ..findings.base import Finding
from ..job.slurm import SUBMITTING
from ..records.figures import LOST_UNDER_A_CAP
from ..records.files import CURES
from ..records.options import JobOptions
from ..records.result import Figures
from ..records.spec import AllocatorSpec, TrialSpec
from ..run import Purpose, Run
from ..stages.context import Context, Steps
from ..stages.replay import replay

# By what they cost the user: a variable, a longer command, and last a plan that holds for one shape of job only.
_CHEAPEST_FIRST = ("expandable", "caching", "remap", "arena", "rmm", "planned")
_VARIABLES = {"expandable": "expandable_segments:True", "caching": "expandable_segments:False"}


@dataclass(frozen=True)
class _Change:
    allocator: AllocatorSpec
    is_another_allocator: bool
    raises_the_cap: bool


def try_allocators(context: Context, measured: Run, uncapped: Run) -> Steps[str | int | Finding]:
    """The cure in words, with the lines to paste. Failing that, the bytes that are missing, or why nobody knows."""
    assert measured.ending.oom and uncapped.trace
    figures, ran = measured.figures, context.spec.allocator_of(measured.figures)
    # The cap and the card as an allocator that is no pool would have them.
    cap_bytes, card_bytes = measured.ending.oom["cap_bytes"], measured.ending.oom["card_bytes"]
    if ran.is_pool:
        cap_bytes += GROWTH_BYTES if cap_bytes == card_bytes else 0
        card_bytes += GROWTH_BYTES
    if (peak := uncapped.least_peak_bytes) > card_bytes:
        return peak - card_bytes
    others = [AllocatorSpec.named(name) for name in _CHEAPEST_FIRST if name != ran.name]
    changes = [_Change(each, True, False) for each in others if peak <= cap_bytes]
    if cap_bytes < card_bytes:
        changes += [_Change(ran, False, True)] if ran.name != "async" else []
        changes += [_Change(each, True, True) for each in others]

    least = []
    for change in changes:
        unusable_bytes = GROWTH_BYTES if change.allocator.is_pool else 0
        limit = min(card_bytes - unusable_bytes, card_bytes if change.raises_the_cap else cap_bytes)
        if limit < card_bytes:
            limit -= LOST_UNDER_A_CAP.get(change.allocator.name, 0)
        folder = context.folder / CURES / change.allocator.name
        replayed = yield from replay(context, uncapped.trace, change.allocator, folder, limit)
        if status_of(replayed) == "ok":
            return _words(change, context.spec, figures, figures["device_bytes"] - card_bytes, replayed.figures)
        if status_of(replayed) == "oom":
            least.append(replayed.figures.get("min_budget_bytes", peak) + unusable_bytes)
        elif status_of(replayed) != "unsupported":
            return unfinished(replace(replayed, purpose=Purpose.CURE))
    return max(min(least, default=peak) - card_bytes, MIB)


def _words(change: _Change, spec: TrialSpec, measured: Figures, context_bytes: int, replayed: Figures) -> str:
    name, least_bytes = change.allocator.name, replayed["min_budget_bytes"]
    modelled = " (a model of its policy)" if replayed["allocator_source"] == "model" else ""
    needs = f"in a replay of the whole job it needs {format_bytes(least_bytes)}"
    raising = _raising(spec, least_bytes + LOST_UNDER_A_CAP.get(name, 0) + context_bytes, measured["device_bytes"])
    if not change.is_another_allocator:
        return f"a higher cap finishes it; {needs}:\n{raising}"

    what = f"{name}{modelled} with a higher cap" if change.raises_the_cap else f"{name}{modelled}"
    lines = [raising] if change.raises_the_cap else []
    if not spec.job:
        lines = [" ".join([f"allocator={name}", *lines])]
        what += spec.without_its_options
    elif name in _VARIABLES:
        lines.append(f"export PYTORCH_CUDA_ALLOC_CONF={_VARIABLES[name]}")
    else:
        plan = " allocator.plan=plan.zip" if name == "planned" else ""
        lines.append(f"alloclab exec allocator={name}{plan} -- {_command_of(spec.job)}")
        what += ", with RMM in the job's environment," if name == "rmm" else ""
        what += ", with the plan.zip of a trial under allocator=planned," if plan else ""
    return "\n".join([f"{what} finishes it; {needs}:", *lines])


def _raising(spec: TrialSpec, budget_bytes: int, device_bytes: int) -> str:
    """With the key that the trial's command has, since it may not have both."""
    if spec.budget_bytes == device_bytes:  # no key set the cap, so the script did
        return "remove the script's memory fraction"
    if "utilization" in spec.given:
        return f"utilization={min(math.ceil(1000 * budget_bytes / device_bytes) / 1000, 1):g}"
    return f"budget={min(math.ceil(budget_bytes / MIB), device_bytes // MIB)}MiB"


def _command_of(job: JobOptions) -> str:
    """As the user would type it. `exec` needs the card, so under Slurm it goes inside the job."""
    if (name := os.path.basename(job.argv[0])) in SUBMITTING:
        return f"COMMAND  # for the command that {name} runs on the node"
    return shlex.join(job.as_typed)
