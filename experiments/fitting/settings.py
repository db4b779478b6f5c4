"""For our runtime: the fastest settings that fit, the longest context that fits, or what is missing.

The runtime's own sizing rules most settings out without running them. The few that are left run as a sweep, so
every answer has been confirmed by a trial. Keys that the user gives are never changed.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...devices.units import MIB, format_bytes
from ...trials.errors import BadInput
from ...trials.workloads import GENERATING
from ..config.composed import Composed
from ..config.resolve import resolve
from ..reports.terminal import say
from .candidates import candidate_of, candidates_for, longest_by_sizing
from .longest import STEP_TOKENS, find_longest, say_longest
from .lossy import show_faster, show_longer
from .rounds import Rounds, show

_TRIED = 4
_MARGIN_BYTES = 24 * MIB  # a longer context may cost the allocator one more segment of 20 MiB


class _Search:
    def __init__(self, rounds: Rounds) -> None:
        self.rounds, self.run = rounds, rounds.run

    def fastest(self, composed: Composed) -> None:
        candidates = candidates_for(composed)
        likely = [each for each in candidates if each.excess_bytes <= 0]
        # The best few of the fastest schedule that fits, and the best of the next, which leaves more KV resident.
        other = [each for each in likely if each.job.choices != likely[0].job.choices][:1]
        tried = [each for each in likely if each not in other][: _TRIED - len(other)] + other
        results = self.run([each.job for each in tried]) if tried else []
        if any(result.fits for result in results):
            show_faster(composed, results, self.rounds)
            return
        leanest = min(candidates, key=lambda each: each.excess_bytes)
        (result,) = self.run([leanest.job], min_budget=True, trace=True)
        if result.fits:
            show_faster(composed, [result], self.rounds)
            return
        if "min_budget_bytes" in result.figures:
            missing = format_bytes(max(result.figures["min_budget_bytes"] - result.figures["cap_bytes"], 2 * MIB))
            say(
                (f"Nothing fits: {missing} is missing. ", "bold red"),
                f"The leanest settings need {format_bytes(result.figures['min_budget_bytes'])} for the allocator, "
                f"which can have {format_bytes(result.figures['cap_bytes'])}:",
            )
            show(leanest.job, result.doubts)
        show_faster(composed, [], self.rounds)
        if composed.config["prompt"] is None and composed.config["prompt_file"] is None:
            self.longest(composed, leanest.sizing.max_tokens)

    def longest(self, composed: Composed, limit: int | None = None) -> None:
        """Up to `limit`, or else the trained length."""
        short = candidates_for(composed.changed({"tokens": STEP_TOKENS}))
        trained = short[0].sizing.architecture.trained_tokens - composed.config["new_tokens"] + 1
        lengths = [*range(STEP_TOKENS, limit or trained, STEP_TOKENS), limit or trained]

        best = max(short, key=lambda each: longest_by_sizing(each, lengths))  # of equals, the fastest
        found, sure, slack = None, None, 0
        for _ in range(2):  # sizing errs on the safe side, so the first trial says by how much
            if (tokens := longest_by_sizing(best, lengths, slack)) <= (found.config["tokens"] if found else 0):
                break
            trial = candidate_of(best.job.changed({"tokens": tokens}))
            (result,) = self.run([trial.job], report=False, min_budget=True, trace=True)
            if not result.fits:
                break
            if sure and result.unsureness > sure.unsureness:
                break  # the shorter one is sure
            found, sure = trial.job, result
            if "min_budget_bytes" not in result.figures:
                break
            slack = (
                trial.excess_bytes + result.figures["cap_bytes"] - result.figures["min_budget_bytes"] - _MARGIN_BYTES
            )
        if not (found and sure):
            say(("No context length fits with these settings.", "bold red"))
            show_longer(composed, lengths, 0)
            return
        say_longest(found, sure, trained)
        show_longer(composed, lengths, found.config["tokens"])


def fit_settings(configs: Sequence[Composed], rounds: Rounds, *, longest: bool) -> None:
    composed, *others = configs
    kind = composed.config["workload"]["kind"]
    if others or kind not in GENERATING or (kind == "transformers" and not longest):
        raise BadInput(
            "fit searches the settings of one job of workload=inference, or with --longest the length of one of "
            "workload=transformers: give one value for each key. For your own job, put its command after --"
        )
    if resolve(composed.changed({"tokens": 1})).cap_bytes is None:
        raise BadInput("fit needs a real or virtual GPU: the CPU has no budget to fit")
    if longest and (composed.config["prompt"] or composed.config["prompt_file"]):
        raise BadInput("fit --longest chooses the length itself, so it takes no prompt")
    limit = composed.config["tokens"] if "tokens" in composed.given else None
    if kind == "transformers":
        find_longest(composed, rounds, limit)
    elif longest:
        _Search(rounds).longest(composed, limit)
    else:
        _Search(rounds).fastest(composed)
