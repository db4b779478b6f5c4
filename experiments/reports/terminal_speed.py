"""The summary's rows about time and cost."""

from __future__ import annotations

from ...trials.conclusion import Conclusion
from ...trials.records.result import Result, cards_of
from .measures import source_of_times, times_with_source

_UNITS = ((2 * 86400, 86400, "days"), (2 * 3600, 3600, "hours"), (120, 60, "minutes"), (0.1, 1, "s"), (0, 0.001, "ms"))


def _number(value: float) -> str:
    if value >= 100:
        return f"{float(f'{value:.3g}'):,.0f}"
    return f"{value:.3g}" if value >= 0.001 else "under 0.001"


def duration(seconds: float) -> str:
    size, unit = next((size, unit) for least, size, unit in _UNITS if abs(seconds) >= least)
    return f"{_number(seconds / size)} {unit}"


def speed_rows(result: Result) -> dict[str, str]:
    """By their labels. One that does not apply is empty."""
    if not Conclusion.of(result).fits:
        return {}
    source, has_step = source_of_times(result), result.get("est_step_s", 0) > 0
    return {
        "speed": f"{_step(result)}, {source}" if has_step else _generation(result),
        "step": _parts(result) if has_step else "",
        "links": " and ".join(result["links"]) + ", assumed" if result.get("links") else "",
        "whole job": f"{_whole(result)}, {source}" if "est_total_s" in result else "",
    }


def _step(result: Result) -> str:
    text = f"{duration(result['est_step_s'])} a step"
    if "est_samples_per_s" not in result:
        return text
    return f"{text}, {_number(result['est_samples_per_s'])} samples a second"


def _parts(result: Result) -> str:
    parts = []
    if samples := result.get("samples_per_step"):
        sides = ", ".join("varying" if side < 0 else str(side) for side in result.get("sample_shape", ()))
        parts.append(f"{samples:,} sample{'s' * (samples != 1)}" + (f" of shape [{sides}]" if sides else ""))
    if "est_host_wait_s" in result:
        host, others = (result.get(key, 0) / result["est_step_s"] for key in ("est_host_wait_s", "est_communication_s"))
        waits = f"{host:.0%} waiting for the host"
        if others or cards_of(result) > 1:
            waits += f", {others:.0%} waiting for other cards"
        parts.append(f"{max(1 - round(host, 2) - round(others, 2), 0):.0%} the card's work, {waits}")
    return "; ".join(parts)


def _generation(result: Result) -> str:
    if not (times := times_with_source(result)):
        return ""
    spreads = " and ".join(f"{result[key]:.0%}" for key in ("prefill_spread", "decode_spread") if key in result)
    return times + (f" (spread {spreads})" if spreads else "")


def _whole(result: Result) -> str:
    text, cards = duration(result["est_total_s"]), cards_of(result)
    if cards > 1:
        text += f" on {cards:,} cards"
    if "est_cost" in result:
        text += f", costing {_number(result['est_cost'])} at {result['price']:g} a card-hour"
    return text
