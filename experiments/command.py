"""The default command: one trial, or a sweep."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from . import store
from .compose import compose_all
from .files import LOG, RESULT, Result
from .plan import Plan, Trial, make_plan
from .summary import device_of, print_line, print_summary, program, row, say
from .sweep import deferred_signals, run_trials
from .tracking import Tracker


def main(arguments: Sequence[str]) -> int:
    if not (jobs := compose_all(arguments)):
        return 0
    plan = make_plan(jobs)
    results: dict[Path, Result] = {}

    def ended(trial: Trial, result: Result) -> None:
        results[trial.folder] = result
        tracker.trial_ended(trial, result)
        (print_line if plan.sweep_folder else print_summary)(trial.name, result)

    with deferred_signals() as stop:
        tracker, status = Tracker(plan, f"{program()} {shlex.join(arguments)}"), "FAILED"
        try:
            run_trials(plan.trials, plan.jobs, tracker.trial_started, ended, stop)
            status = "KILLED" if stop else "FINISHED"
        finally:
            tracker.close(status)
    _print_ending(plan, results, tracker)
    if stop:
        return 128 + stop[0]
    return 0 if all(result["status"] in ("ok", "oom") for result in results.values()) else 1


def _print_ending(plan: Plan, results: dict[Path, Result], tracker: Tracker) -> None:
    if plan.sweep_folder:
        counts = Counter(result["status"] for result in results.values())
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        say((f"{len(results)} of {len(plan.trials)} trials: {tally}", "bold"))
        for device in dict.fromkeys(map(device_of, results.values())):
            row("device", device)
        modelled = {each["allocator"] for each in results.values() if each.get("allocator_source") == "model"}
        notes = [f"{name} is a model of its policy, not the real allocator" for name in sorted(modelled)]
        for note in dict.fromkeys(notes + [note for each in results.values() for note in each.get("notes", ())]):
            row("note", note)
        row("results", str(plan.sweep_folder))
    else:
        for folder, result in results.items():
            row("result", str(folder / RESULT))
            if result["status"] in ("failed", "timeout") or result["workload"] == "script":
                row("log", str(folder / LOG))
    if tracker.recorded:
        hint = "" if store.is_served(tracker.uri) else f"  (serve it with `{program()} ui`)"
        row("MLflow", tracker.link(tracker.parent_id or next(iter(tracker.run_ids.values()))) + hint)
    if tracker.error:
        missed = len(results) - len(tracker.recorded)
        say(
            ("warning: ", "yellow"),
            f"the MLflow store {store.without_password(tracker.uri)} is unreachable or refused the run, "
            f"so {missed} of {len(results)} results were not logged. They stay on disk, in "
            f"{plan.sweep_folder or plan.trials[0].folder / RESULT}. The store said: {tracker.error}",
            stderr=True,
        )
