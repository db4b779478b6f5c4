"""What a sweep's results say: the command to run, where things fit, and how allocators compare."""

from __future__ import annotations

import math
import shlex
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from ...devices.units import format_bytes
from ...trials.records.result import Result, has_doubts
from ..config.quoting import command_line
from .sweep_data import Row, Sweep
from .terminal import fits_words

# Trials that differ in these are different jobs, and none of them is a better way to run another.
_JOB_KEYS = ("device", "model", "tokens", "new_tokens", "dtype", "prompt", "workload.path", "workload.args")
_JOB_KEYS += ("value", "rank", "steps", "batch")
_SAME_TIME = 1.005
MOST_COLUMNS = 6


@dataclass(frozen=True)
class Recommendation:
    job: str  # empty if the sweep has only one
    text: str
    command: str | None
    row: Row | None
    remedy: str | None = None  # where nothing fits
    to_paste: str | None = None  # what the user's own job needs to behave as the trial did


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[list[str]]

    def only(self, kept: Sequence[int]) -> Table:
        return Table([self.columns[index] for index in kept], [[row[index] for index in kept] for row in self.rows])

    def without_empty_columns(self) -> Table:
        return self.only([index for index in range(len(self.columns)) if any(row[index] for row in self.rows)])


def label(row: Row, keys: Sequence[str]) -> str:
    return " ".join(f"{key}={row.params[key]}" for key in keys if key in row.params)


def grouped(rows: Sequence[Row], key: Callable[[Row], str]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def by_job(sweep: Sweep) -> dict[str, list[Row]]:
    keys = [key for key in sweep.varying if key.startswith(_JOB_KEYS)]
    return grouped(sweep.rows, lambda row: label(row, keys))


def _memory_rank(row: Row) -> tuple[float, ...]:
    result = row.result
    size = result.get("min_budget_bytes") or row.working_bytes or math.inf
    return size, result.get("allocator_source") == "model", result.get("allocator") != "caching"


def surest(rows: Sequence[Row]) -> list[Row]:
    """Those without doubts; else those that were only stopped early; else all."""
    return [row for row in rows if not row.doubts] or [row for row in rows if not has_doubts(row.result)] or list(rows)


def recommend(job: str, rows: Sequence[Row]) -> Recommendation:
    if not (fitting := [row for row in rows if row.fits]):
        ooms = [row.result["oom"] for row in rows if "live_bytes" in row.result.get("oom", {})]
        verdicts = ", ".join(sorted({oom["verdict"] for oom in ooms}))
        doubted = ", with doubts" if any(row.doubts for row in rows if "oom" in row.result) else ""
        text = f"nothing fits ({verdicts}){doubted}" if ooms else "no trial ran to its end"
        remedies = (f"for {row.name}: {row.result['remedy']}" for row in rows if "remedy" in row.result)
        return Recommendation(job, text, None, None, next(remedies, None))
    passed_over = len(fitting) - len(surest(fitting))
    fitting = surest(fitting)
    fits = "fits without doubts" if passed_over and not fitting[0].doubts else fits_words(fitting[0].result)
    if timed := [(row.seconds, row) for row in fitting if row.seconds]:
        fastest = min(seconds for seconds, _ in timed)
        best = min((row for seconds, row in timed if seconds <= fastest * _SAME_TIME), key=_memory_rank)
        unit = "s a step" if "est_step_s" in best.result else "s"
        text = f"the fastest that {fits}: {best.seconds:.3g} {unit} ({best.time_basis})"
    else:
        best = min(fitting, key=_memory_rank)
        text = f"the least memory that {fits} ({best.basis})"
    for words, key in (("live", "peak_live_bytes"), ("least budget", "min_budget_bytes")):
        text += f", {words} {format_bytes(best.result[key])}" if key in best.result else ""
    text += f", under {best.allocator}" if best.allocator else ""
    return Recommendation(job, text, command_line(best.overrides), best, to_paste=_threshold_settings(best))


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


def map_axes(sweep: Sweep, most_columns: int = MOST_COLUMNS) -> tuple[list[str], list[str]]:
    """The swept keys that go down a map and those that go across, dealt so that it is nearly square."""

    def size(keys: Sequence[str]) -> int:
        return len({label(row, keys) for row in sweep.rows})

    down, across = [], []
    for key in sweep.varying:
        has_room = size([*across, key]) <= most_columns and size(across) <= size(down)
        (across if has_room else down).append(key)
    return down, across


def verdict_of(result: Result, *, short: bool = False) -> str:
    """A short one marks any doubt with "?"."""
    if result["status"] == "ok" and not short:
        return fits_words(result)
    if result["status"] == "ok":
        words = "fits"
    elif "oom" in result:
        words = f"OOM: {'frag' if short and result['oom']['verdict'] == 'fragmentation' else result['oom']['verdict']}"
    elif "peak_live_bytes" in result:
        words = f"{result['status']}, live {format_bytes(result['peak_live_bytes'])} so far"
    else:
        words = result["status"]
    return words + ("?" if short else ", with doubts") if result.get("doubts") else words


def outcome_of(result: Result) -> str:
    return verdict_of(result) + (" (model)" if result.get("allocator_source") == "model" else "")


def outcome(row: Row | None) -> str:
    return outcome_of(row.result) if row else ""


def frontier(rows: Sequence[Row]) -> list[Row]:
    """Those that no other trial beats in both memory and time, by rising memory. One with doubts beats none without."""
    best: list[Row] = []
    for row in sorted(surest(rows), key=lambda row: (row.working_bytes, row.seconds)):
        if not best or (row.seconds or 0) < (best[-1].seconds or 0):
            best.append(row)
    return best


def allocators_side_by_side(sweep: Sweep) -> Table:
    """Memory is compared over the settings that every allocator fits, so that each has had the same work."""
    with_allocator = [row for row in sweep.rows if row.allocator]
    mixed = len({row.basis for row in with_allocator}) > 1
    groups = grouped(with_allocator, lambda row: f"{row.allocator}, {row.basis}" if mixed else row.allocator)
    others = [key for key in sweep.varying if not key.startswith("allocator")]
    fitted = [{label(row, others) for row in rows if row.fits} for rows in groups.values()]
    common = set.intersection(*fitted) if fitted else set()
    table = Table(["allocator", "fits", "median live", "median reserved", "median need"], [])
    for name, rows in groups.items():
        shared = [row.result for row in rows if row.fits and label(row, others) in common]
        doubted = sum(1 for row in rows if row.fits and has_doubts(row.result))
        fits = f"{sum(row.fits for row in rows)} of {len(rows)}" + (f", {doubted} with doubts" if doubted else "")
        table.rows.append([name, fits])
        for key, show in (
            ("peak_live_bytes", format_bytes),
            ("peak_reserved_bytes", format_bytes),
            ("need", "{:.3f}".format),
        ):
            values = [result[key] for result in shared if key in result]
            table.rows[-1].append(show(median(values)) if values else "")
    return table.without_empty_columns()
