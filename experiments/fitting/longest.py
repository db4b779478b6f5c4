"""The longest context that fits under `workload=transformers`. Any model may be behind it, so trials find it."""

from __future__ import annotations

from ...trials.conclusion import Conclusion
from ...trials.workloads.generation import trained_length
from ..config.composed import Composed
from ..config.resolve import resolve
from ..reports.terminal import say
from .rounds import Rounds, show, verb_of

STEP_TOKENS = 256
_UNSTATED_LENGTH = 1 << 20  # for a model that names no trained length
_MOST_GROWTH = 16  # from one try to the next, since a long one is slow


def say_longest(composed: Composed, conclusion: Conclusion, trained: int) -> None:
    why = " (the model's trained length)" if composed.config["tokens"] == trained else ""
    say((f"The longest context that {verb_of(conclusion)} is {composed.config['tokens']:,} tokens{why}:", "bold"))
    show(composed, conclusion.doubts)


def _next_length(fitting: dict[int, Conclusion], too_long: list[int], limit: int) -> int | None:
    """Where the peaks so far would reach the cap. After an OOM, what is left is halved."""
    low = max(fitting, default=0)
    if too_long:
        guess = (low + min(too_long)) // 2
    elif len(fitting) < 2:
        guess = max(_MOST_GROWTH * low, STEP_TOKENS)
    else:
        before = sorted(fitting)[-2]
        last, rise = fitting[low].figures, fitting[low].figures["peak_live_bytes"]
        rise -= fitting[before].figures["peak_live_bytes"]
        more = (last["cap_bytes"] - last["peak_live_bytes"]) * (low - before) // max(rise, 1)
        guess = min(low + max(more, STEP_TOKENS), _MOST_GROWTH * low)
    guess = min(guess // STEP_TOKENS * STEP_TOKENS, limit)
    return guess if guess > low else None


def find_longest(composed: Composed, rounds: Rounds, limit: int | None) -> None:
    """Up to `limit`, or else the trained length."""
    generation = resolve(composed.changed({"tokens": 1})).generation
    assert generation
    trained = (trained_length(generation.config) or 0) - generation.new_tokens + 1
    fitting: dict[int, Conclusion] = {}
    too_long: list[int] = []
    while tokens := _next_length(fitting, too_long, limit or (trained if trained > 0 else _UNSTATED_LENGTH)):
        trial = composed.changed({"tokens": tokens})
        (result,) = rounds.run([trial], report=False, rerun_uncapped=False, min_budget=False)
        if result.fits:
            fitting[tokens] = result
        else:
            too_long.append(tokens)
    if fitting:
        say_longest(composed.changed({"tokens": max(fitting)}), fitting[max(fitting)], trained)
    else:
        say(("No context length fits with these settings.", "bold red"))
