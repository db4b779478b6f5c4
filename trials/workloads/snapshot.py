"""Replays a recording through the chosen allocator, on the virtual GPU."""

from __future__ import annotations

import functools
import hashlib
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ...allocators import AllocatorError
from ...devices import discover
from ...devices.device import MOST_VIRTUAL_BYTES, whole_pages
from ...traces.diagnose import describe_request, overlap_in
from ...traces.format import Kind, Trace, TraceError
from ...traces.formats.readers import read_trace
from ...traces.oom_record import oom_record
from ...traces.replay import Outcome, Replayer, demand_of
from ..errors import BadInput, Unsupported
from ..findings.replayed import LeastPool, OfTheTrace, RecordingEnds
from ..keys import Keys
from ..records.files import TRACE
from ..records.options import Options
from ..records.result import figures_of
from ..records.spec import AllocatorSpec, TrialSpec
from ..run import Ending, How, Run
from ..worker.session import Session
from ..worker.supply_plan import supply_plan
from . import Workload
from .replay_fidelity import Comparison, Course


@dataclass(frozen=True)
class SnapshotOptions(Options):
    trace: str  # the recording, as a trace in the command's folder
    card_bytes: int | None = None  # what the allocator can have of the card, if that is known
    as_recorded: bool = False  # start from the recorded layout


@functools.cache
def _imported(path: Path, device_index: int | None, folder: Path) -> tuple[Path, Trace]:
    """Read once for a whole sweep, and kept with its results. The trace that comes back has no events."""
    trace = read_trace(path, device_index)
    digest = hashlib.sha256(np.ascontiguousarray(trace.events).view(np.uint8).data)
    digest.update(repr(trace.sites).encode(errors="replace"))
    saved = folder / f"input-{digest.hexdigest()[:16]}.zip"
    trace.save(saved)
    return saved, replace(trace, events=trace.events[:0].copy())


def resolve(keys: Keys, spec: TrialSpec) -> TrialSpec:
    path = keys.text("workload.path", "the path of a PyTorch snapshot, an RMM log or an alloclab trace")
    index = keys.whole_or_auto("workload.device_index", 0, 1023)
    start = keys.choice("workload.start", ("auto", "recorded", "empty"))
    try:
        saved, trace = _imported(Path(path).expanduser(), index, keys.folder)
    except TraceError as error:
        raise BadInput(f"workload.path={path}: {error}") from error
    allocator = _allocator(keys, spec, trace)
    card, cap, chosen = _room(keys, spec, allocator, trace)
    if start == "recorded" and allocator.name != trace.allocator:
        raise BadInput(f"workload.start=recorded needs the recorded allocator, {trace.allocator}; use auto or empty")
    as_recorded = start == "recorded" or (start == "auto" and not chosen and allocator.name == trace.allocator)
    options = SnapshotOptions(str(saved), card, as_recorded)
    device = replace(spec.device.unlimited(), name=spec.device.name if _names_card(keys) else "replay")
    return replace(spec, device=device, allocator=allocator, budget_bytes=cap, options=options)


def _allocator(keys: Keys, spec: TrialSpec, trace: Trace) -> AllocatorSpec:
    """The recorded one unless another is asked for, with its recorded options under those that are given."""
    chosen = spec.allocator
    if trace.allocator in ("expandable", "rmm", "arena", "remap", "planned") and not any(
        key.startswith("allocator") for key in keys.given
    ):
        chosen = AllocatorSpec.named(trace.allocator)
    if chosen.name != trace.allocator:
        return chosen
    recorded = {
        key: value
        for key, value in trace.allocator_options.items()
        if key in chosen.options and value != chosen.options[key] and f"allocator.{key}" not in keys.given
    }
    chosen = replace(chosen, options=chosen.options | recorded)
    try:
        chosen.create()
    except ValueError as error:
        raise BadInput(f"the recorded allocator.{error}. Override it") from error
    spec.notes.extend(f"allocator.{key}={value} is taken from the recording" for key, value in recorded.items())
    keys.config["allocator"] = {"backend": chosen.backend, **chosen.options}
    return chosen


def _names_card(keys: Keys) -> bool:
    kind = keys.get("device.kind")
    return kind in ("virtual", "cuda") or (kind == "auto" and any(key.startswith("device.") for key in keys.given))


def _room(keys: Keys, spec: TrialSpec, allocator: AllocatorSpec, trace: Trace) -> tuple[int | None, int | None, bool]:
    """What the allocator can have of the card and of the budget, None for unlimited, and whether the user chose."""
    card, context = trace.card_bytes, 0
    if _names_card(keys) or (card is None and "utilization" in keys.given):
        context = spec.device.context_bytes
        card = replace(spec, allocator=allocator, budget_bytes=spec.device.total_bytes or None).cap_bytes
    if keys.get("budget") is not None:  # a recording has no context, so all of it goes to the allocator
        cap = keys.size("budget", 1, MOST_VIRTUAL_BYTES)
        return card and max(card, cap), cap, True
    if card and (context or "utilization" in keys.given):
        total = spec.device.total_bytes if context else card
        return card, min(max(int(total * keys.get("utilization")) - context, 1), card), True
    return card, trace.cap_bytes, False


def run(spec: TrialSpec, session: Session) -> Run:
    allocator, options, figures = spec.allocator.create(), spec.options_as(SnapshotOptions), session.figures
    if allocator.needs_torch and not discover.can_host_virtual():
        raise Unsupported(f"allocator={allocator.name} is PyTorch's own, and {discover.why_no_virtual()}")
    session.check(allocator)
    recorded = Trace.load(Path(options.trace))
    demand, replayer = demand_of(recorded), Replayer(allocator, spec.device)
    session.report("plan")
    figures.update(supply_plan(allocator, spec, session.folder, demand))
    del figures["device_bytes"]
    figures.update(
        {"allocator": allocator.name, "allocator_source": allocator.source(spec.device), "events": len(recorded)}
    )
    session.findings += map(OfTheTrace, recorded.notes)
    figures["recorded"] = {"source": recorded.source}
    if recorded.allocator:
        figures["recorded"]["allocator"] = recorded.allocator
    if peak_reserved_bytes := int(recorded.reserved_bytes().max(initial=0)):
        figures["recorded"]["peak_reserved_bytes"] = peak_reserved_bytes

    session.report("search")
    least = replayer.min_budget(demand)
    if least is not None:
        figures["min_budget_bytes"] = least
    if least:
        figures["need"] = least / demand.least_peak_bytes
    cap = MOST_VIRTUAL_BYTES if spec.budget_bytes is None else min(whole_pages(spec.budget_bytes), MOST_VIRTUAL_BYTES)
    if spec.budget_bytes is None and allocator.takes_whole_cap and least is not None:
        cap = least
        session.findings.append(LeastPool())

    outcome = replayer.run(
        demand,
        cap,
        as_recorded=options.as_recorded and allocator.restores_layout,
        progress=lambda share: session.report("replay", share, allocator.stats()),
    )
    done = len(demand) if outcome.failed_at is None else outcome.failed_at
    figures["peak_live_bytes"] = int(demand.live_bytes()[:done].max(initial=0))
    figures["peak_reserved_bytes"] = outcome.stats.peak_reserved_bytes
    figures.update(figures_of(allocator.details()))
    card = options.card_bytes
    replayed = _as_replayed(demand, outcome.addresses, outcome.failed_at, spec, card, cap)
    if overlap := overlap_in(replayed):
        return session.run(Ending(How.FAILED, overlap))
    if spec.trace:
        replayed.save(session.folder / TRACE)
    difference, ends_in_oom = None, recorded.final_oom is not None
    if allocator.name == recorded.allocator:
        comparison = _compare(spec, replayer, recorded, _course_of(outcome, cap), least)
        session.findings += comparison.notes()
        difference = comparison.difference_that_matters()
    if difference:
        session.findings.append(difference)
    elif outcome.failed_at is None and ends_in_oom:
        session.findings.append(RecordingEnds())
    if outcome.failed_at is None:
        return session.run()
    oom = describe_request(demand, done, card or MOST_VIRTUAL_BYTES, cap) | {"card_bytes": card}
    if outcome.oom:
        oom |= {"reserved_bytes": outcome.oom.reserved_bytes, "largest_free_bytes": outcome.oom.largest_free_bytes}
    if oom["verdict"] == "fragmentation" or not ends_in_oom:
        peak = demand.least_peak_bytes
        finishes = None if ends_in_oom and peak <= cap else peak <= cap  # such a recording stops short of the job
        oom["uncapped"] = {"peak_live_bytes": peak, "perfect_allocator_finishes": finishes}
    reason = f"event {done:,} of {len(demand):,} does not fit"
    return session.run(Ending(How.OUT_OF_MEMORY, reason, oom_record(oom)))


def _course_of(outcome: Outcome, cap_bytes: int) -> Course:
    return Course(outcome.failed_at is None, cap_bytes, outcome.stats.peak_reserved_bytes)


def _compare(spec: TrialSpec, replayer: Replayer, recorded: Trace, trial: Course, least: int | None) -> Comparison:
    """Where the trial has a budget or a start of its own, one more replay tells their effect from replay's error."""
    cap = min(whole_pages(recorded.cap_bytes or MOST_VIRTUAL_BYTES), MOST_VIRTUAL_BYTES)
    recording = Course(recorded.final_oom is None, cap, int(recorded.reserved_bytes().max(initial=0)))
    if any(value != recorded.allocator_options.get(key) for key, value in spec.allocator.options.items()):
        return Comparison(recording, trial, None, least)
    control = trial
    is_as_recorded = spec.options_as(SnapshotOptions).as_recorded and trial.cap_bytes == cap
    if replayer.allocator.restores_layout and not is_as_recorded:
        try:
            control = _course_of(replayer.run(demand_of(recorded), cap, as_recorded=True), cap)
        except AllocatorError:  # the recorded layout is only approximate, and does not fit the recorded budget
            control = None
    return Comparison(recording, trial, control, least)


def _as_replayed(
    demand: Trace, addresses: np.ndarray, failed_at: int | None, spec: TrialSpec, card: int | None, cap: int
) -> Trace:
    """The trial's own trace: the same requests at the addresses that this allocator gave them."""
    stop = len(demand) if failed_at is None else failed_at + 1
    kept = np.isin(demand.events["kind"][:stop], (Kind.ALLOC, Kind.FREE, Kind.EMPTY_CACHE, Kind.OOM))
    events = demand.events[:stop][kept]
    events["kind"][events["kind"] == Kind.OOM] = Kind.EMPTY_CACHE  # all that a survived OOM does in a replay
    events["address"] = addresses[:stop][kept]
    if failed_at is not None:
        events["kind"][-1] = Kind.OOM
    return Trace(
        events,
        demand.sites,
        [(int(np.count_nonzero(kept[:start])), name) for start, name in demand.phases if start < stop],
        source=f"a replay of {demand.source}",
        allocator=spec.allocator.name,
        allocator_options=spec.allocator.options,
        card_bytes=card,
        cap_bytes=None if cap == MOST_VIRTUAL_BYTES else cap,
    )


@functools.cache
def _events_of(trace: str) -> str:
    return hashlib.sha256(Trace.load(Path(trace)).events.view("u1").data).hexdigest()


def _identity(spec: TrialSpec, for_plan: bool) -> Any:
    """Its trace is a copy in the sweep's own folder, and its card makes no difference to a plan."""
    options = spec.options_as(SnapshotOptions)
    return _events_of(options.trace) if for_plan else asdict(options) | {"trace": _events_of(options.trace)}


WORKLOAD = Workload(SnapshotOptions, resolve, run, is_recording=True, identity=_identity)
