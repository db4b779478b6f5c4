"""Prints the answer of `alloclab explain`."""

from __future__ import annotations

from typing import Any

from ...devices.units import format_bytes
from ...traces.formats.programs import ROWS
from ...traces.oom_record import oom_record
from ...traces.verdict import Verdict
from ..cures.rows import cure_rows
from ..reports.terminal import row, say
from ..reports.terminal_oom import diagnosis_rows, holder_lines, kinds_line

_CAUSES: dict[Verdict, str] = {
    "capacity": "the job needs more than there is",
    "budget": "the job hit its cap",
    "fragmentation": "fragmentation",
    "others": "other processes hold the memory",
    "host": "the host ran out, not the card",
    "unknown": "the cause is not shown",
}
_CLOSER_CAUSES: dict[str | None, str] = {
    "request": "one request is too large",
    "private pools": "private pools hold idle memory",
    "thin margin": "nearly full, a little fragmented",
    "library": "a library holds the memory",
    "driver": "refused, though it has room",
} | {obstacle: each.headline for obstacle, each in ROWS.items() if each.headline}


def print_answer(answer: dict[str, Any]) -> None:
    say((_headline(answer), "bold"))
    rows = [("from", answer["source"])]
    if "verdict" in answer:
        rows += diagnosis_rows(oom_record(answer | {"remarks": []}))
        rows += [("cause", answer["circumstance"])] if "circumstance" in answer else []
    elif "cause" in answer:
        rows.append(("cause", answer["cause"]))
    rows += _peak(answer)
    for label, key in (("doubt", "doubts"), ("inexact", "inexact"), ("note", "remarks")):
        rows += [(label, text) for text in answer.get(key, ())]
    rows += _earlier(answer)
    if "remedy" in answer:
        sentence, *to_paste = answer["remedy"].split("\n")
        is_cure = answer.get("verdict", "unknown") != "unknown"
        rows += [("cure" if is_cure else "next", sentence), *(("", line) for line in to_paste)]
    rows += cure_rows(answer.get("cures"), answer.get("uncapped", {}))
    if "command" in answer:
        rows += [("next", "to compare allocators:"), ("", answer["command"])]
    for label, text in rows:
        row(label, text)


def _headline(answer: dict[str, Any]) -> str:
    doubts = ", with doubts" if "doubts" in answer else ""
    if answer.get("state_only"):
        return "Only a final state: it cannot show whether there was an OOM"
    if "verdict" not in answer:
        if "cause" in answer:
            return "Not an OOM"
        return f"No OOM{' so far' if answer.get('so_far') else ''}{doubts}"
    cause = _CAUSES[answer["verdict"]]
    if answer["verdict"] != "others" or "circumstance" in answer:
        cause = _CLOSER_CAUSES.get(answer.get("obstacle"), cause)
    card = f" ({format_bytes(answer['total_bytes'])} card)" if "total_bytes" in answer else ""
    return f"Out of memory{doubts}: {cause}{card}"


def _peak(answer: dict[str, Any]) -> list[tuple[str, str]]:
    rows = []
    if "verdict" not in answer and "peak_live_bytes" in answer:
        peak = format_bytes(answer["peak_live_bytes"]) + (" so far" if answer.get("so_far") else "")
        rows.append(("live" if answer.get("state_only") else "peak live", peak))
    if kinds := kinds_line(answer.get("peak_by_kind", {})):
        rows.append(("at peak", kinds))
    shown_with_oom = answer.get("holders") if "verdict" in answer else None
    holders = answer.get("peak_holders") or answer.get("holders")
    names_a_line = any(not holder["line"].startswith("(no Python line") for holder in holders or ())
    if holders and names_a_line and holders != shown_with_oom:
        rows.append(("lines", holder_lines(holders)))
    return rows


def _earlier(answer: dict[str, Any]) -> list[tuple[str, str]]:
    """A line for each message but the one that decides."""
    lines, deciding = [], int("verdict" in answer)
    messages = answer.get("messages", ())
    for message in messages[: len(messages) - deciding]:
        figures = [
            f"{format_bytes(message[f'{word}_bytes'])} {word}"
            for word in ("live", "requested")
            if f"{word}_bytes" in message
        ]
        lines.append(
            ", ".join([message["verdict"], *figures]) + ("; the job survived it" if "survived" in message else "")
        )
    if (more := answer.get("message_count", 0) - deciding - len(lines)) > 0:
        lines.insert(0, f"({more:,} more before these)")
    return [("earlier", "\n".join(lines))] if lines else []
