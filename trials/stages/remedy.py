"""After an OOM: the cheapest change that finishes the job, found by replaying the job's uncapped trace."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from typing import NamedTuple

from ...devices.device import GROWTH_BYTES
from ...devices.nccl import NCCL2_BY_DEFAULT
from ...devices.torch_build import release_of
from ...devices.units import MIB, format_bytes
from ...traces.format import Trace
from ...traces.formats.private_pools import private_streams
from ..records.files import REMEDIES, TRACE, UNCAPPED
from ..records.result import Result
from ..records.spec import AllocatorSpec, TrialSpec
from ..workloads.leaner import Leaner, leaner_than
from .context import Context, Steps
from .replay import replay

# By what they cost the user: a variable, two lines of code, and last a plan that holds for one shape of job only.
_CHEAPEST_FIRST = ("expandable", "caching", "remap", "arena", "rmm", "planned")
_VARIABLES = {"expandable": "expandable_segments:True", "caching": "expandable_segments:False"}
# A replay's card is as large as its cap. Under a cap below the card, expandable segments lose up to three pages of
# 20 MiB: we hold PyTorch one short, and it counts a whole request though the pages at its two ends may be mapped.
LOST_UNDER_A_CAP = {"expandable": 60 * MIB}


class Remedy(NamedTuple):
    words: str  # one sentence, and under it the lines to paste
    finishes: bool  # False if it only says what is missing


@dataclass(frozen=True)
class _Change:
    allocator: AllocatorSpec
    is_another_allocator: bool
    raises_the_cap: bool


def find_remedy(context: Context, result: Result, ran: AllocatorSpec, uncapped: Result) -> Steps[Remedy | None]:
    """None if the replays did not all come to an end."""
    # The cap and the card as an allocator that is no pool would have them.
    cap_bytes, card_bytes = result["oom"]["cap_bytes"], result["oom"]["card_bytes"]
    if ran.is_pool:
        cap_bytes += GROWTH_BYTES if cap_bytes == card_bytes else 0
        card_bytes += GROWTH_BYTES
    peak = uncapped.get("least_peak_bytes", uncapped["peak_live_bytes"])
    if peak > card_bytes:
        return (yield from _without_an_allocator(context, peak - card_bytes, uncapped))
    trace = context.folder / UNCAPPED / TRACE
    has_pools = len(private_streams(Trace.load(trace))) > 0
    may_use_nccl2 = "world_size" in result and release_of(result["versions"]["torch"]) >= NCCL2_BY_DEFAULT
    names = _VARIABLES if has_pools or may_use_nccl2 else _CHEAPEST_FIRST  # our allocators refuse CUDA graphs and nccl2
    others = [AllocatorSpec.named(name) for name in names if name != ran.name]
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
        folder = context.folder / REMEDIES / change.allocator.name
        replayed = yield from replay(context, trace, change.allocator, folder, limit)
        if replayed["status"] == "ok":
            return Remedy(_words(change, context.spec, result, result["device_bytes"] - card_bytes, replayed), True)
        if replayed["status"] == "oom":
            least.append(replayed.get("min_budget_bytes", peak) + unusable_bytes)
        elif replayed["status"] != "unsupported":
            context.notes.append(f"the search for a remedy ended as {replayed['status']}: {replayed['reason']}")
            return None
    missing_bytes = max(min(least, default=peak) - card_bytes, MIB)
    return (yield from _without_an_allocator(context, missing_bytes, uncapped))


def _without_an_allocator(context: Context, missing_bytes: int, uncapped: Result) -> Steps[Remedy]:
    largest = ""
    if kinds := uncapped.get("peak_by_kind"):
        kind = max(kinds, key=kinds.__getitem__)
        largest = f". The largest kind of memory at its peak is {kind}, {format_bytes(kinds[kind])}"
    if leaner := leaner_than(context.spec):
        run = yield from context.wait(context.start(leaner.spec, context.folder / REMEDIES / "settings"), "remedy")
        if run["status"] == "ok":
            sentence = f"no allocator finishes the job as it is set{largest}. {_other_settings(leaner, run)}"
            return Remedy(f"{sentence}:\n{' '.join(leaner.keys)}", True)
    missing = format_bytes(missing_bytes)
    return Remedy(f"no allocator finishes the job on this card: {missing} is missing{largest}", False)


def _other_settings(leaner: Leaner, run: Result) -> str:
    host = format_bytes(leaner.sizing.host_weight_bytes + leaner.sizing.host_kv_bytes)
    step_s = run.get("est_decode_s_per_token")
    speed = f", and decode in an estimated {1000 * step_s:,.0f} ms a token" if step_s else ""
    return f"These changes cost no quality, and finished it on the virtual GPU. They keep {host} in host RAM{speed}"


def _words(change: _Change, spec: TrialSpec, result: Result, context_bytes: int, replayed: Result) -> str:
    name, least_bytes = change.allocator.name, replayed["min_budget_bytes"]
    modelled = " (a model of its policy)" if replayed["allocator_source"] == "model" else ""
    needs = f"in a replay of the whole job it needs {format_bytes(least_bytes)}"
    budget_mib = math.ceil((least_bytes + LOST_UNDER_A_CAP.get(name, 0) + context_bytes) / MIB)
    budget = f"{min(budget_mib, result['device_bytes'] // MIB)}MiB"
    has_own_cap = spec.budget_bytes == result["device_bytes"]  # no key set it, so the script did
    raising = "remove the script's memory fraction" if has_own_cap else f"budget={budget}"
    if not change.is_another_allocator:
        return f"a higher cap finishes it; {needs}:\n{raising}"

    what = f"{name}{modelled} with a higher cap" if change.raises_the_cap else f"{name}{modelled}"
    lines = [raising] if change.raises_the_cap else []
    if spec.workload != "script":
        lines = [" ".join([f"allocator={name}", *lines])]
    elif name in _VARIABLES:
        lines.append(f"export PYTORCH_CUDA_ALLOC_CONF={_VARIABLES[name]}")
    else:
        if result.get("environment", sys.prefix) != sys.prefix:
            lines.append("# needs alloclab in the job's environment, and so Python 3.11 and torch 2.11 or later")
        plan = ', plan="plan.zip"' if name == "planned" else ""
        lines += ["from alloclab.allocators import install", f'install("{name}", utilization=1{plan})']
        what += ", with the plan.zip of a trial under allocator=planned," if plan else ""
    return "\n".join([f"{what} finishes it; {needs}:", *lines])
