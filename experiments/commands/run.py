"""The default command: one trial, or a sweep."""

from __future__ import annotations

import contextlib
import functools
import json
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ...trials.conclusion import Conclusion
from ...trials.records.files import LOG, PAGE, RESULT
from ...trials.records.result import INTERRUPTED, Result
from ...trials.records.secrets import hidden
from ..config.compose import compose_all
from ..config.hydra_flags import answer_flags
from ..config.overrides import is_hydras
from ..config.quoting import command_line
from ..config.trials import Trial, TrialSet, check_trials
from ..config.user_command import SEPARATOR, split_command, without_secrets
from ..reports.build import build_report, sweep_answer
from ..reports.sweep_data import write_manifest
from ..reports.terminal import device_of, print_line, print_summary, program, row, say, versions_of
from ..sweeps import mlflow_store as store
from ..sweeps.local import Runner, deferred_signals, run_trials
from ..sweeps.mlflow_address import served_port
from ..sweeps.mlflow_runs import Tracker
from ..sweeps.resume import Ledger


def main(arguments: Sequence[str]) -> int:
    ours, command = split_command(without_secrets(arguments))
    as_json = "--json" in ours
    ours = [each for each in ours if each != "--json"]
    suffix = [SEPARATOR, *command] if command else []
    if answer_flags(ours, suffix):
        return 0
    configs = compose_all([*ours, *suffix], may_launch=True)
    runner: Runner = run_trials
    if configs[0].remote:
        from ..sweeps.cluster import run_as_jobs  # submitit is an extra

        runner = functools.partial(run_as_jobs, configs)
    shown = [hidden([each])[0] if is_hydras(each) else each for each in ours]  # a launcher's `setup` may hold a secret
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        trial_set = check_trials(configs)
        code, results = execute(trial_set, command_line([*shown, *suffix]), runner)
    if as_json:
        answer = sweep_answer(trial_set.sweep_folder) if trial_set.sweep_folder else next(iter(results.values()), None)
        print(json.dumps(answer, indent=2))
    return code


def execute(
    trial_set: TrialSet, command: str, runner: Runner = run_trials, *, report: bool = True
) -> tuple[int, dict[Path, Result]]:
    """Runs, prints, logs and reports. Returns the exit code, and the results by folder."""
    results: dict[Path, Result] = {}

    def ended(trial: Trial, result: Result, reused: bool = False) -> None:
        results[trial.folder] = result
        tracker.trial_ended(trial, result, reused=reused)
        if not stop:  # or it may have been cut off between its result and its follow-up
            ledger.note_ended(trial)
        if not reused:
            (print_line if trial_set.sweep_folder else print_summary)(trial.name, result)

    with deferred_signals() as stop, Ledger(trial_set) as ledger:
        tracker, status, reports = Tracker(trial_set, command, ledger.sweep_id), "FAILED", []
        try:
            if trial_set.sweep_folder:
                write_manifest(trial_set, command, ledger.sweep_id)
            for warning in ledger.warnings:
                say(("warning: ", "yellow"), warning, stderr=True)
            for trial, result in ledger.finished:
                ended(trial, result, reused=True)
            if results:
                say(f"Resuming: {len(results)} of {len(trial_set.trials)} trials had finished, and are not run again.")
            runner(
                [each for each in trial_set.trials if each.folder not in results],
                trial_set.jobs,
                tracker.trial_started,
                ended,
                stop,
            )
            tracker.wait()
            if trial_set.sweep_folder and report and not stop:
                reports = build_report(trial_set.sweep_folder, tracker.page_links())
            status = "KILLED" if stop else "FINISHED"
        finally:
            tracker.close(status, reports)
        if not (stop or tracker.error or _were_cut_short(results)):
            ledger.forget()
    _print_ending(trial_set, results, tracker)
    if stop:
        return 128 + stop[0], results
    return int(not all(Conclusion.of(result).is_decided for result in results.values())), results


def _were_cut_short(results: dict[Path, Result]) -> bool:
    """Whether any was, as by a cluster's scheduler."""
    return any(result.get("reason") == INTERRUPTED for result in results.values())


def _print_ending(trial_set: TrialSet, results: dict[Path, Result], tracker: Tracker) -> None:
    if trial_set.sweep_folder:
        counts = Counter(result["status"] for result in results.values())
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        say((f"{len(results)} of {len(trial_set.trials)} trials: {tally}", "bold"))
        for device in dict.fromkeys(device_of(each) for each in results.values() if "device" in each):
            row("device", device)
        for versions in filter(None, dict.fromkeys(map(versions_of, results.values()))):
            row("versions", versions)
        modelled = {each["allocator"] for each in results.values() if each.get("allocator_source") == "model"}
        notes = [f"{name} is a model of its policy, not the real allocator" for name in sorted(modelled)]
        notes += [note for each in results.values() for note in each.get("notes", ())]
        for note in dict.fromkeys(notes):
            row("note", note)
        for refused in dict.fromkeys(line for each in results.values() for line in each.get("refused_connections", ())):
            row("refused", refused)
        if _were_cut_short(results):
            row("note", "the same command runs the trials that did not end, and keeps the others")
        row("results", str(trial_set.sweep_folder))
    else:
        for folder, result in results.items():
            row("result", str(folder / RESULT))
            if (folder / PAGE).exists():
                row("view", str(folder / PAGE))
            if result["status"] in ("failed", "timeout") or trial_set.trials[0].spec.job:
                row("log", str(folder / LOG))
    if tracker.recorded and tracker.links:
        row("MLflow", "\n".join(tracker.links))
        if not (store.is_served(tracker.uri) or served_port(tracker.uri)):
            row("", f"(serve it with `{program()} ui`)")
    if tracker.view_error and not tracker.error:
        row(
            "note", f"there is no link to a table of the trials, since the store refused its view: {tracker.view_error}"
        )
    if tracker.error:
        missed = len(results) - len(tracker.recorded)
        say(
            ("warning: ", "yellow"),
            f"the MLflow store {store.without_password(tracker.uri)} is unreachable or refused the run, "
            f"so {missed} of {len(results)} results were not logged. They stay on disk, in "
            f"{trial_set.sweep_folder or trial_set.trials[0].folder / RESULT}. The store said: {tracker.error}",
            "\nRun the same command again to upload them." if trial_set.sweep_folder else "",
            stderr=True,
        )
