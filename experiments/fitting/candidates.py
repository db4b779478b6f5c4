"""The settings of our runtime that `fit` may choose, each with what the runtime's own sizing says of it."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...runtime.sizing import Sizing
from ...trials.errors import BadInput
from ...trials.workloads.inference import sizing_of
from ..config.composed import Composed
from ..config.resolve import resolve

_CHOICES = {  # fastest first
    "runtime.offload_weights": (False, True),
    "runtime": ("gpu_only", "layerwise", "streaming"),
    "chunk": (4096, 1024, 256, 128),
    "num_kv_buffers": (2, 1),
}


@dataclass(frozen=True)
class Candidate:
    job: Composed  # the job with the settings that are tried
    sizing: Sizing
    room_bytes: int

    @property
    def excess_bytes(self) -> int:
        return self.sizing.device_bytes - self.room_bytes


def candidate_of(composed: Composed) -> Candidate:
    spec = resolve(composed)
    return Candidate(composed, sizing_of(spec), spec.cap_bytes or 0)


def candidates_for(composed: Composed) -> list[Candidate]:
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
            found.append(candidate_of(composed.changed(_without_defaults(changes))))
        except BadInput as error:  # such as too little host RAM, which other settings may not need
            refusals.append(error)
    if not found:
        raise refusals[0]
    return found


def _without_defaults(changes: dict[str, Any]) -> dict[str, Any]:
    """A flag is off unless it is given, so the printed command need not say so."""
    return {key: value for key, value in changes.items() if value is not False}


def longest_by_sizing(base: Candidate, lengths: Sequence[int], slack_bytes: int = 0) -> int:
    """The last of the rising lengths that the runtime's sizing allows, or 0."""

    def too_long(tokens: int) -> bool:
        try:
            return candidate_of(base.job.changed({"tokens": tokens})).excess_bytes > slack_bytes
        except BadInput:
            return True

    allowed = bisect.bisect_left(lengths, True, key=too_long)
    return lengths[allowed - 1] if allowed else 0
