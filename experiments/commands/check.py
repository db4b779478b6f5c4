"""`alloclab check`, for CI: one trial that must fit, without doubts, with headroom, and no larger than its baseline."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...devices.units import MIB, format_bytes, parse_bytes
from ...trials.conclusion import Conclusion
from ...trials.errors import BadInput
from ...trials.findings import DOUBT_CODES
from ...trials.records.files import LOG
from ...trials.records.result import Result
from .. import verbose
from ..comparing.baseline import read_baseline, write_baseline
from ..comparing.difference import compare, own_settings, print_difference
from ..comparing.peak import Peak, peak_of_trial
from ..config.compose import composed_aside
from ..config.composed import Composed
from ..config.trials import Trial, check_trials
from ..config.user_command import SEPARATOR, split_command, without_secrets
from ..reports.terminal import print_summary, printable, row, say, wrapped
from ..sweeps.local import deferred_signals, run_trials

FAILED = 3
_TOLERANCE = 0.02
_LOG_LINES = 30


def main(arguments: Sequence[str]) -> int:
    ours, command = split_command(without_secrets(arguments))
    options = _parse(ours)
    baseline = _baseline_before(options)
    with (
        contextlib.redirect_stdout(sys.stderr if options.json else sys.stdout),
        composed_aside([*options.overrides, *([SEPARATOR, *command] if command else [])]) as configs,
        deferred_signals() as stop,
    ):
        trial, results = _one_trial(configs, options), []
        run_trials([trial], 1, lambda _: None, lambda _, result: results.append(result), stop)
        if stop:
            return 128 + stop[0]
        code = _judge(trial, configs[0].given, results[0], baseline, options)
    if options.json:
        print(json.dumps(results[0], indent=2))
    return code


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="alloclab check",
        usage="%(prog)s [options] [KEY=VALUE ...] [-- COMMAND]",
        description="Run one trial, and exit with 3 unless it passes. It leaves no files, and needs no MLflow.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--baseline", type=Path, metavar="FILE", help="fail if peak live has grown past this file's")
    add("--update", action="store_true", help="write the baseline instead, if the trial passes otherwise")
    add("--tolerance", type=_share, metavar="PERCENT", help=f"the growth that passes; {_TOLERANCE:.0%}% by default")
    add("--headroom", type=_size, metavar="SIZE", help="fail unless the cap could be lower by this much")
    add("--allow", type=_codes, action="extend", default=[], metavar="CODE", help="a doubt that passes; repeatable")
    add("--json", action="store_true", help="print the trial's result")
    add(*verbose.FLAGS, action="store_true", help=verbose.HELP)
    options, options.overrides = parser.parse_known_args(arguments)
    if unknown := [each for each in options.overrides if re.match(r"--?(?!config-|c[dnp]\b|m\b|multirun)\w", each)]:
        parser.error(f"unknown option {unknown[0]}")
    if not options.baseline and (options.update or options.tolerance is not None):
        parser.error("--update and --tolerance need --baseline FILE")
    return options


def _share(text: str) -> float:
    if not re.fullmatch(r"\d{1,4}(\.\d{1,9})? ?%|0", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage, such as 2%")
    return float(text.removesuffix("%")) / 100


def _size(text: str) -> int:
    try:
        size = parse_bytes(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    if size < MIB and re.fullmatch(r"[\d.]+", text) and float(text):
        raise argparse.ArgumentTypeError(f"{text} needs a unit, such as {text}GiB")
    return size


def _codes(text: str) -> list[str]:
    for code in (codes := text.split(",")):
        if code not in DOUBT_CODES:
            raise argparse.ArgumentTypeError(f"{code!r} is not one of {', '.join(DOUBT_CODES)}")
    return codes


def _baseline_before(options: argparse.Namespace) -> Peak | None:
    """Read even for --update, so that a file which is not a baseline is never written over."""
    path = options.baseline
    if path and options.update and not path.parent.is_dir():
        raise BadInput(f"--baseline {path}: there is no folder {path.parent}")
    is_new = path and options.update and not (path.exists() and path.stat().st_size)
    return read_baseline(path) if path and not is_new else None


def _one_trial(configs: Sequence[Composed], options: argparse.Namespace) -> Trial:
    if len(configs) != 1 or configs[0].sweep_folder:
        raise BadInput("check runs one trial: give one value for each key, and no -m or experiment")
    (composed,) = configs
    if options.headroom is not None and composed.config["trace"] is True and "min_budget" not in composed.given:
        composed = replace(composed, config=composed.config | {"min_budget": True})
    (trial,) = check_trials([composed]).trials
    if trial.spec.device.kind == "cpu":
        raise BadInput("check needs a card, and this trial would run on the CPU: name one, such as device=rtx3090")
    if options.headroom is not None and trial.spec.budget_bytes is None:
        raise BadInput("--headroom needs a cap, and this recording has none: give device= or budget=")
    return trial


def _judge(
    trial: Trial, given: Sequence[str], result: Result, baseline: Peak | None, options: argparse.Namespace
) -> int:
    if not (conclusion := Conclusion.of(result)).is_decided:
        print_summary(trial.name, result)
        _print_end_of_log(trial.folder / LOG)
        return 1
    faults = _faults(result, options)
    peak = replace(peak_of_trial(trial.folder), settings=_chosen_settings(trial, given), notes=[])
    if baseline:
        difference, tolerance = compare(baseline, peak), _TOLERANCE if options.tolerance is None else options.tolerance
        if difference.live_bytes > baseline.live_bytes * tolerance and not options.update:
            faults.append(
                f"peak live is more than {tolerance * 100:g}% over the baseline. If that is meant, add --update"
            )
        if faults:  # what grew is what failed it
            difference.by_line.sort(key=lambda change: change[1] < 0)
        print_difference(difference, "baseline", "now")
        say()
    print_summary(trial.name, result)
    if options.headroom is not None and conclusion.fits:
        row("headroom", _headroom(result)[1])
    if options.update and not faults:
        write_baseline(options.baseline, peak)
        row("baseline", f"written to {options.baseline}")
    for fault in faults:
        say((wrapped(f"check failed: {fault}", 2), "bold red"))
    if not faults:
        say(("check passed", "bold green"))
    return FAILED if faults else 0


def _faults(result: Result, options: argparse.Namespace) -> list[str]:
    if not (conclusion := Conclusion.of(result)).fits:
        return ["the job does not fit"]
    faults = []
    if doubted := [code for code in dict.fromkeys(conclusion.doubt_codes) if code not in options.allow]:
        faults.append(f"it has doubts. To accept them, add --allow {','.join(doubted)}")
    if options.headroom is not None and (headroom := _headroom(result)[0]) < options.headroom:
        faults.append(f"its headroom, {format_bytes(headroom)}, is less than {format_bytes(options.headroom)}")
    return faults


def _headroom(result: Result) -> tuple[int, str]:
    """Live memory would overstate it, since an allocator needs more than that."""
    if "min_budget_bytes" in result:
        needed, basis = result["min_budget_bytes"], "the least cap in which a replay completes"
    else:
        needed, basis = result.get("peak_reserved_bytes", 0), "peak reserved, since no replay measured what it needs"
    headroom = max(result.get("cap_bytes", 0) - needed, 0)
    return headroom, f"{format_bytes(headroom)} over {basis}"


def _chosen_settings(trial: Trial, given: Sequence[str]) -> dict[str, Any]:
    """Those of the command line, since all would bury them in the baseline."""
    chosen = itertools.chain(["device", "allocator"], ["chunk_size" if key == "chunk" else key for key in given])
    settings = {key: trial.params[key] for key in chosen if key in trial.params}
    if command := trial.params.get("workload.command"):
        settings["command"] = " ".join(command)
    return own_settings(settings)


def _print_end_of_log(path: Path) -> None:
    """The trial's folder is about to go."""
    if path.exists() and (lines := path.read_text(errors="replace").splitlines()[-_LOG_LINES:]):
        say("The end of its log:\n", printable("\n".join(lines)))
