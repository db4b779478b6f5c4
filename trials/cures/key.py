"""The `levers` key."""

from __future__ import annotations

from ...probe.levers import LEVERS
from ..errors import BadInput
from ..keys import Keys
from ..records.spec import TrialSpec


def levers_of(keys: Keys, spec: TrialSpec) -> list[str]:
    given = keys.get("levers")
    if given in (None, "none"):
        return []
    names = str(given).split("+")
    if not set(names) <= set(LEVERS):
        raise keys.refuse("levers", f"none, or any of {', '.join(LEVERS)}, joined by +")
    if not spec.kind.runs_a_job:
        raise BadInput(f"levers={given} changes a job of your own: give its command after --")
    if spec.real_numbers or keys.get("workload.files") == "direct":
        raise BadInput(
            f"levers={given} changes the job, so it runs only in a rehearsal, where nothing that the job writes is "
            "kept: choose a virtual card, such as device=a100_80gb, and leave workload.files=safe"
        )
    return [name for name in LEVERS if name in names]
