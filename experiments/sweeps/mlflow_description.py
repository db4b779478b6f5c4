"""The summary that an MLflow run shows as its description. That is Markdown, so all of it is one block of code."""

from __future__ import annotations

from collections.abc import Iterable

from ...trials.conclusion import Conclusion
from ...trials.records.result import Result
from ..reports.effects import effects_of
from ..reports.recommendations import recommendations_of
from ..reports.sweep_data import Sweep
from ..reports.terminal import printable, summary_rows

_LABEL_WIDTH = 11  # a fence that is indented by more than 3 is text, so no user's line can end the block
_FENCE, _CUT = "```", "(too long to show in full)"


def describe_trial(result: Result, longest: int) -> str:
    return _block([("outcome", Conclusion.of(result).headline), *summary_rows(result)], longest)


def describe_sweep(sweep: Sweep, longest: int) -> str:
    rows: list[tuple[str, str | None]] = []
    for best in recommendations_of(sweep):
        rows += [("job", best.job), ("when", best.when), ("best", best.text), ("command", best.command)]
        rows.append(("to use", best.to_paste))
        rows.append(("cure", best.cure))
        rows += [("doubt", doubt) for doubt in (best.row.doubts if best.row else ())]
    rows += [("effect", f"{effect.key}: {text}") for effect in effects_of(sweep) for text in effect.sentences]
    return _block([(label, text) for label, text in rows if text], longest)


def _block(rows: Iterable[tuple[str, str]], longest: int) -> str:
    """At most `longest` characters. Only whole rows are kept, since a command that was cut short would still run."""
    lines, room = [], longest - len(f"{_FENCE}\n{_CUT}\n{_FENCE}")
    for label, text in rows:
        text = ("\n" + " " * _LABEL_WIDTH).join(text.splitlines())
        line = f"{label:<{_LABEL_WIDTH - 1}} " + printable(text)
        if len(line) < room:
            lines.append(line)
            room -= len(line) + 1
        elif _CUT not in lines:
            lines.append(_CUT)
    return "\n".join([_FENCE, *lines, _FENCE])
