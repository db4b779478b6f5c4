"""The rows of a summary that tell of levers and cures. Each is a label and a text; lines to paste have no label."""

from __future__ import annotations

from ...devices.units import format_bytes
from ...probe.levers import stored_lever
from ...traces.oom_record import Uncapped
from ...trials.conclusion import fits_words
from ...trials.conclusion.speed import estimated
from ...trials.records.cure import Cure, LeverUse
from ...trials.records.result import Result
from ..reports.terminal_speed import duration

Rows = list[tuple[str, str]]

_NO_CURE = (
    "no lever is enough. `fit` finds the largest batch or the fewest cards that fit: put {} in the command where "
    "that number goes"
)


def lever_rows(result: Result) -> Rows:
    """Of a trial that ran with `levers=`."""
    return idle_lever_rows(result) if result.get("status") == "oom" else _edit_rows(result.get("levers", {}), "lever")


def idle_lever_rows(result: Result) -> Rows:
    return _edit_rows(_idle(result.get("levers", {})), "")


def _idle(used: dict[str, LeverUse]) -> dict[str, LeverUse]:
    return {lever: use for lever, use in used.items() if not use.get("changed")}


def cure_rows(cures: list[Cure] | None, own: Uncapped) -> Rows:
    """`own` is the job's run without levers."""
    if cures is None:
        return []
    fitting = [cure for cure in cures if cure["fits"]]
    shown = fitting or [cure for cure in cures[:1] if "peak_live_bytes" in cure and not _is_idle(cure)]
    rows = []
    for cure in shown:
        rows.append(("cure" if fitting else "best", _outcome(cure, own)))
        rows += _edit_rows(cure["used"] if fitting else _idle(cure["used"]), "write")
        if allocator := cure.get("allocator"):
            rows += [("write", f"for allocator={allocator}, before the job starts")]
            rows += [("", "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True")]
    rows += [("tried", _outcome(cure, own)) for cure in cures if cure not in shown]
    doubts = dict.fromkeys(doubt for cure in fitting for doubt in cure.get("doubts", ()))
    rows += [("doubt", f"with a cure, {doubt}") for doubt in doubts]
    return rows if fitting else [*rows, ("next", _NO_CURE)]


def _is_idle(cure: Cure) -> bool:
    return not any(use.get("changed") for use in cure["used"].values())


def _outcome(cure: Cure, own: Uncapped) -> str:
    name = f"levers={cure['levers']}"
    if "reason" in cure:
        return f"{name}: {cure['reason']}"
    if _is_idle(cure):
        reasons = [stored_lever(lever).why_unchanged(use) for lever, use in cure["used"].items()]
        return f"{name} changed nothing: {'; '.join(reasons)}"
    peak = f"live {format_bytes(cure['peak_live_bytes'])} (virtual GPU)"
    results = "changes the results" if cure["changes_results"] else "same results"
    return f"{name} {_whether_it_fits(cure)}: {peak}; {_cost(cure, own)}; {results}"


def _whether_it_fits(cure: Cure) -> str:
    if not cure["fits"]:
        return "does not fit, for fragmentation" if cure.get("fragments") else "does not fit"
    return fits_words(cure.get("steps"), has_doubts="doubts" in cure)


def _cost(cure: Cure, own: Uncapped) -> str:
    for key, words in (("est_step_s", "a step"), ("est_total_s", "in all")):
        if key in cure:
            change = f" ({cure[key] / own[key] - 1:+.0%})" if own.get(key) else ""
            return f"{duration(cure[key])} {words}{change}, {estimated(cure.get('est_error'))}"
    return "no estimate of its time"


def _edit_rows(used: dict[str, LeverUse], label: str) -> Rows:
    rows = []
    for lever, use in used.items():
        if use.get("changed"):
            where, lines = stored_lever(lever).lines_for(use)
            rows += [(label, f"for {lever}, {where}:"), *(("", f"  {line}") for line in lines)]
            rows += [("note", f"with {lever}, {effect}")] if (effect := stored_lever(lever).side_effect_of(use)) else []
        else:
            rows.append(("note", f"{lever} changed nothing: {stored_lever(lever).why_unchanged(use)}"))
    return rows
