"""Which of a sweep's trials to run: for each job the fastest that fits, then the leanest, then the plainest."""

from __future__ import annotations

import functools
import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...devices.presets import choices_of, preset
from ...devices.units import format_bytes
from ...trials.keys import GROUPS
from ..config.compose import defaults
from ..config.quoting import command_line
from ..config.trials import flatten
from .measures import DECODE, PREFILL, SAME, TIMES, Time, least_budget_of, resident_kv_words, times_of
from .sweep_data import Row, Sweep, grouped, have_least_caps

# Trials that differ in these are different jobs, and none of them is a better way to run another.
_JOB_KEYS = ("device", "model", "tokens", "new_tokens", "dtype", "prompt", "workload.path", "workload.args")
_JOB_KEYS += ("value", "rank", "steps", "batch")


@dataclass(frozen=True)
class Recommendation:
    job: str  # empty if the sweep has only one
    text: str
    row: Row | None
    cure: str | None = None  # where nothing fits
    when: str = ""  # the numbers of new tokens for which it beats the job's first recommendation

    @property
    def title(self) -> str:
        return ", ".join(filter(None, [self.job or "Recommended", self.when]))

    @property
    def command(self) -> str | None:
        return command_line(self.row.overrides) if self.row else None

    @property
    def to_paste(self) -> str | None:
        """What the user's own job needs to behave as the trial did."""
        return _threshold_settings(self.row) if self.row else None


def by_job(sweep: Sweep) -> dict[str, list[Row]]:
    keys = [key for key in sweep.varying if key.startswith(_JOB_KEYS)]
    return grouped(sweep.rows, lambda row: row.label(keys))


def recommendations_of(sweep: Sweep) -> list[Recommendation]:
    found = []
    for job, rows in by_job(sweep).items():
        found.append(first := recommend(job, rows))
        if first.row:
            found += _for_other_lengths(job, first.row, _eligible(rows))
    return found


def surest(rows: Sequence[Row]) -> list[Row]:
    """Those without doubts; else those that were only stopped early; else all."""
    least = min((row.conclusion.unsureness for row in rows), default=0)
    return [row for row in rows if row.conclusion.unsureness == least]


def _eligible(rows: Sequence[Row]) -> list[Row]:
    """The surest of those that fit. A lossy trial is never chosen for the user while an exact one would do."""
    sure = surest([row for row in rows if row.fits])
    return [row for row in sure if not row.is_lossy] or sure


def recommend(job: str, rows: Sequence[Row]) -> Recommendation:
    """For the number of new tokens that the trials ran with."""
    if not (fitting := [row for row in rows if row.fits]):
        ooms = [row.result["oom"] for row in rows if "live_bytes" in row.result.get("oom", {})]
        verdicts = ", ".join(sorted({oom["verdict"] for oom in ooms}))
        doubted = ", with doubts" if any(row.doubts for row in rows if "oom" in row.result) else ""
        text = f"nothing fits ({verdicts}){doubted}" if ooms else "no trial ran to its end"
        cures = (f"for {row.name}: {row.result['remedy']}" for row in rows if "remedy" in row.result)
        return Recommendation(job, text, None, next(cures, None))
    best = _best(_eligible(rows))
    is_surer = not best.doubts and any(row.doubts for row in fitting)
    fits = "fits without doubts" if is_surer else best.conclusion.words
    if best.is_lossy:
        fits += ", and is lossy"
    elif any(row.is_lossy for row in fitting):
        fits += " with nothing lossy"
    merit = "the fastest" if best.seconds else "the least memory"
    return Recommendation(job, f"{merit} that {fits}: {_figures(best)}", best)


def _figures(row: Row) -> str:
    live = format_bytes(row.result["peak_live_bytes"]) if "peak_live_bytes" in row.result else ""
    least = least_budget_of(row.result)
    memory = {"live": live, "least budget": least and least + resident_kv_words(row.result), "under": row.allocator}
    parts = [times_of(row.result), *(f"{name} {text}" for name, text in memory.items() if text)]
    return f"{', '.join(filter(None, parts))} ({f'times {row.time_basis}' if row.seconds else row.basis})"


def _best(rows: Sequence[Row]) -> Row:
    if timed := [row for row in rows if row.seconds]:
        rows = _fastest(timed)
    by_cap = have_least_caps(rows)
    sizes = [math.inf if (size := row.memory_bytes(by_cap)) is None else size for row in rows]
    lean = [(size, row) for size, row in zip(sizes, rows, strict=True) if size <= min(sizes) * SAME]
    return min(lean, key=lambda each: (*_departures(each[1]), each[0]))[1]


def _fastest(rows: Sequence[Row]) -> list[Row]:
    """Those that keep up in every phase with the best; if none does, with the trial that is fastest as a whole."""

    def keeping_up(pacemakers: Sequence[Row]) -> list[Row]:
        leaders = [{row.name for row in _leaders(rows, time, pacemakers)} for time in TIMES]
        return [row for row in rows if all(row.name in names for names in leaders)]

    return keeping_up(rows) or keeping_up([min(rows, key=lambda row: row.seconds or 0)])


def _leaders(rows: Sequence[Row], time: Time, pacemakers: Sequence[Row]) -> list[Row]:
    pace = min(time.seconds_of(row.result) or math.inf for row in pacemakers)
    return [row for row in rows if (time.seconds_of(row.result) or math.inf) <= pace * _tolerance(row, time)]


def _tolerance(row: Row, time: Time) -> float:
    return max(SAME, 1 + time.spread_of(row.result))


def _departures(row: Row) -> tuple[bool, bool, int]:
    """How far from plain: another allocator than PyTorch's default, a model of one, and settings that are changed."""
    usual = _usual_params(*(str(row.params.get(group)) for group in GROUPS))
    changed = sum(value != usual.get(key) for key, value in row.params.items() if key != "chunk")
    return row.result.get("allocator") != "caching", row.result.get("allocator_source") == "model", changed


@functools.cache
def _usual_params(*choices: str) -> dict[str, Any]:
    """The default of each key, given a choice for each group."""
    usual = defaults(Path())
    chosen = zip(GROUPS, choices, strict=True)
    options = {group: preset(group, name) for group, name in chosen if name in choices_of(group)}
    return usual.choices | flatten(usual.config | options)


def _for_other_lengths(job: str, first: Row, rows: Sequence[Row]) -> list[Recommendation]:
    """The best at prefill and the best at decode, where `first` is not, with the length at which each takes over."""
    phases = {row.name: (PREFILL.seconds_of(row.result) or 0, DECODE.seconds_of(row.result) or 0) for row in rows}
    rows, found = [row for row in rows if all(phases[row.name])], []
    for time in (PREFILL, DECODE) if first in rows else ():
        if first in (leaders := _leaders(rows, time, rows)):
            continue
        other = _best(leaders)
        (prefill, decode), (other_prefill, other_decode) = phases[first.name], phases[other.name]
        if (other_prefill - prefill) * (decode - other_decode) <= 0:
            continue  # their times never cross
        level_at = 1 + (other_prefill - prefill) / (decode - other_decode)  # prefill gives the first token
        last = math.floor(level_at)
        when = f"up to {last:,} new tokens" if time is PREFILL else f"from {last + 1:,} new tokens on"
        found.append(
            Recommendation(
                job, f"the fastest {time.name}{', lossy' * other.is_lossy}: {_figures(other)}", other, when=when
            )
        )
    return found


def _threshold_settings(row: Row) -> str | None:
    """PyTorch collects garbage only under a memory fraction, which the trial had from its cap."""
    if "memory_fraction" not in row.result:
        return None
    options = {"expandable_segments": row.result["allocator"] == "expandable" or None}
    options |= {
        key.removeprefix("allocator."): value for key, value in row.params.items() if key.startswith("allocator.")
    }
    options |= row.result.get("allocator_options", {}) | {"backend": None}
    settings = ",".join(f"{key}:{value}" for key, value in options.items() if value is not None)
    return (
        f"export PYTORCH_CUDA_ALLOC_CONF={shlex.quote(settings)}\n"
        f"torch.cuda.set_per_process_memory_fraction({row.result['memory_fraction']})  # the threshold needs it"
    )


def frontier(rows: Sequence[Row], time: Time) -> list[Row]:
    """Those that no other trial beats in both memory and time, by rising memory. One with doubts beats none without."""
    best: list[Row] = []
    for row in sorted(surest(rows), key=lambda row: (row.working_bytes, time.seconds_of(row.result))):
        if not best or (time.seconds_of(row.result) or 0) < (time.seconds_of(best[-1].result) or 0):
            best.append(row)
    return best
