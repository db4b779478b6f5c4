"""For our runtime: the fastest settings that fit, the longest context that fits, or what is missing.

The runtime's own sizing rules most settings out without running them. The few that are left run as a sweep, so
every answer has been confirmed by a trial. Keys that the user gives are never changed.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...devices.units import MIB, format_bytes
from ...runtime.sizing import Sizing
from ...trials.errors import BadInput
from ...trials.workloads.inference import sizing_of
from ..config.composed import Composed
from ..config.resolve import resolve
from ..reports.terminal import say
from .rounds import Rounds, show

_CHOICES = {  # fastest first
    "runtime.offload_weights": (False, True),
    "runtime": ("gpu_only", "layerwise", "streaming"),
    "chunk": (4096, 1024, 256, 128),
    "num_kv_buffers": (2, 1),
}
_TRIED = 4
_STEP_TOKENS = 256
_MARGIN_BYTES = 24 * MIB  # a longer context may cost the allocator one more segment of 20 MiB


@dataclass(frozen=True)
class Candidate:
    job: Composed  # the job with the settings that are tried
    sizing: Sizing
    room_bytes: int

    @property
    def excess_bytes(self) -> int:
        return self.sizing.device_bytes - self.room_bytes


def _candidate(composed: Composed) -> Candidate:
    spec = resolve(composed)
    return Candidate(composed, sizing_of(spec), spec.cap_bytes or 0)


def _candidates(composed: Composed) -> list[Candidate]:
    given = {*composed.given, *(["chunk"] if "chunk_size" in composed.given else [])}
    free = {key: values for key, values in _CHOICES.items() if key not in given}
    found, refusals = [], []
    for values in itertools.product(*free.values()):
        changes = dict(zip(free, values, strict=True))
        if changes.get("runtime", composed.choices["runtime"]) == "gpu_only" and changes.pop("num_kv_buffers", 2) != 2:
            continue  # it has no ring
        if changes.get("runtime") == "gpu_only" and "num_gpu_blocks" in given:
            continue
        try:
            found.append(_candidate(composed.changed(_without_defaults(changes))))
        except BadInput as error:  # such as too little host RAM, which other settings may not need
            refusals.append(error)
    if not found:
        raise refusals[0]
    return found


def _without_defaults(changes: dict[str, Any]) -> dict[str, Any]:
    """A flag is off unless it is given, so the printed command need not say so."""
    return {key: value for key, value in changes.items() if value is not False}


def _longest_by_sizing(base: Candidate, lengths: Sequence[int], slack_bytes: int = 0) -> int:
    """The last of the rising lengths that the runtime's sizing allows, or 0."""

    def too_long(tokens: int) -> bool:
        try:
            return _candidate(base.job.changed({"tokens": tokens})).excess_bytes > slack_bytes
        except BadInput:
            return True

    allowed = bisect.bisect_left(lengths, True, key=too_long)
    return lengths[allowed - 1] if allowed else 0


class _Search:
    def __init__(self, rounds: Rounds) -> None:
        self.run = rounds.run

    def fastest(self, composed: Composed) -> None:
        candidates = _candidates(composed)
        likely = [each for each in candidates if each.excess_bytes <= 0]
        # The best few of the fastest schedule that fits, and the best of the next, which leaves more KV resident.
        other = [each for each in likely if each.job.choices != likely[0].job.choices][:1]
        tried = [each for each in likely if each not in other][: _TRIED - len(other)] + other
        if tried and any(result["status"] == "ok" for result in self.run([each.job for each in tried])):
            return
        leanest = min(candidates, key=lambda each: each.excess_bytes)
        (result,) = self.run([leanest.job], min_budget=True, trace=True)
        if result["status"] == "ok":
            return
        if "min_budget_bytes" in result:
            missing = format_bytes(max(result["min_budget_bytes"] - result["cap_bytes"], 2 * MIB))
            say(
                (f"Nothing fits: {missing} is missing. ", "bold red"),
                f"The leanest settings need {format_bytes(result['min_budget_bytes'])} for the allocator, "
                f"which can have {format_bytes(result['cap_bytes'])}:",
            )
            show(leanest.job, result.get("doubts", []))
        if composed.config["prompt"] is None and composed.config["prompt_file"] is None:
            self.longest(composed, leanest.sizing.max_tokens)

    def longest(self, composed: Composed, limit: int | None = None) -> None:
        """Up to `limit`, or else the trained length."""
        short = _candidates(composed.changed({"tokens": _STEP_TOKENS}))
        trained = short[0].sizing.architecture.trained_tokens - composed.config["new_tokens"] + 1
        lengths = [*range(_STEP_TOKENS, limit or trained, _STEP_TOKENS), limit or trained]

        best = max(short, key=lambda each: _longest_by_sizing(each, lengths))  # of equals, the fastest
        found, doubts, slack = None, [], 0
        for _ in range(2):  # sizing errs on the safe side, so the first trial says by how much
            if (tokens := _longest_by_sizing(best, lengths, slack)) <= (found.config["tokens"] if found else 0):
                break
            trial = _candidate(best.job.changed({"tokens": tokens}))
            (result,) = self.run([trial.job], report=False, min_budget=True, trace=True)
            if result["status"] != "ok":
                break
            if found and result.get("doubts") and not doubts:
                break  # the shorter one is sure
            found, doubts = trial.job, result.get("doubts", [])
            if "min_budget_bytes" not in result:
                break
            slack = trial.excess_bytes + result["cap_bytes"] - result["min_budget_bytes"] - _MARGIN_BYTES
        if found is None:
            say(("No context length fits with these settings.", "bold red"))
            return
        why = " (the model's trained length)" if found.config["tokens"] == trained else ""
        fits = "fits, with doubts," if doubts else "fits"
        say((f"The longest context that {fits} is {found.config['tokens']:,} tokens{why}:", "bold"))
        show(found, doubts)


def fit_settings(configs: Sequence[Composed], rounds: Rounds, *, longest: bool) -> None:
    composed, *others = configs
    if others or composed.config["workload"]["kind"] != "inference":
        raise BadInput(
            "fit searches the settings of one job of workload=inference: give one value for each key. "
            "For your own job, put its command after --"
        )
    if not _candidates(composed.changed({"tokens": 1}))[0].room_bytes:
        raise BadInput("fit needs a real or virtual GPU: the CPU has no budget to fit")
    if longest and (composed.config["prompt"] or composed.config["prompt_file"]):
        raise BadInput("fit --longest chooses the length itself, so it takes no prompt")
    search = _Search(rounds)
    if longest:
        search.longest(composed, composed.config["tokens"] if "tokens" in composed.given else None)
    else:
        search.fastest(composed)
