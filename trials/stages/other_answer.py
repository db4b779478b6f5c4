"""A job that fails after it read a placeholder may have failed of that. It is run again with the other answer."""

from __future__ import annotations

from dataclasses import replace

from ...probe.values.source_lines import shortened
from ..records.files import LOG, SPEC, write_json
from ..records.options import ScriptOptions
from ..records.result import Result, add_doubt, guesses_of_values
from ..records.spec import TrialSpec
from .context import Context, Steps
from .measure import measure

_MOST_RUNS = 3
_OF_THE_PROGRAM = (
    "NameError",
    "AttributeError",
    "ImportError",
    "ModuleNotFoundError",
    "SyntaxError",
    "FileNotFoundError",
)


def try_other_answer(context: Context, first: Result) -> Steps[Result]:
    """If the job then has a verdict, the trial's later stages give it those answers too."""
    if first["status"] != "failed" or "suspect" not in first:
        return first
    spec, log, lines, latest = context.spec, (context.folder / LOG).read_bytes(), [], first
    for _ in range(_MOST_RUNS):
        if not (more := _next_lines(latest, lines)):
            break
        lines = [*lines, *more]
        context.spec = _answering_otherwise(spec, lines)
        latest = yield from measure(context)
        write_json(context.folder / SPEC, spec.to_json())
        if context.interrupted:
            return latest
        if latest["status"] in ("ok", "oom"):
            where = ", ".join(map(shortened, lines))
            text = f"the job failed on a value that nobody computed, at {where}, and so got the other answer there"
            add_doubt(latest, "guessed_branch", f"{text}. The first time: {first['reason']}")
            return latest

    context.spec = spec
    (context.folder / LOG).write_bytes(log)
    if first["suspect"]["error"] in _OF_THE_PROGRAM and latest["reason"] == first["reason"]:  # no number causes those
        return first
    reason = (
        f"the job failed after it read a placeholder at {shortened(first['suspect']['line'])}, and failed with "
        "the other answer too. The virtual GPU computes no such value, so if the job checks it, turn that check off. "
        f"Its error was {first['reason']}"
    )
    return first | {"status": "unsupported", "reason": reason}


def _next_lines(failed: Result, tried: list[str]) -> list[str]:
    """The last line that read one. Once that has been tried, all the others."""
    if "suspect" not in failed:
        return []
    if failed["suspect"]["line"] not in tried:
        return [failed["suspect"]["line"]]
    lines = (guess["line"] for guess in guesses_of_values(failed))
    return [line for line in dict.fromkeys(lines) if line not in tried]


def _answering_otherwise(spec: TrialSpec, lines: list[str]) -> TrialSpec:
    """A job that writes its files directly has done so once already."""
    options = replace(spec.options_as(ScriptOptions), answered_otherwise=lines)
    return replace(spec, options=options, measured=spec.measured and spec.guards_files)
