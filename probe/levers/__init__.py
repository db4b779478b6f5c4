"""Changes a rehearsed job from outside, to show what an edit would give. A lever is one file, and a line here."""

from __future__ import annotations

from typing import Any

from . import adam8bit, autocast, checkpointing, lean_optimizer, offload_activations
from .job import Job, Use
from .lever import Lever

# Least intrusive first, which is the order in which they are shown.
LEVERS = {
    "lean_optimizer": lean_optimizer.LEVER,
    "checkpointing": checkpointing.LEVER,
    "offload_activations": offload_activations.LEVER,
    "autocast": autocast.LEVER,
    "adam8bit": adam8bit.LEVER,
}
_UNKNOWN = Lever("", install=lambda *_: None, edit=lambda _: ("", []), saves={})


def stored_lever(name: str) -> Lever:
    """For a name in a result, which a later release may have written."""
    return LEVERS.get(name, _UNKNOWN)


def apply_levers(names: list[str], figures: dict[str, Any]) -> Job | None:
    """Inside the job. What each finds goes into the figures."""
    if not names:
        return None
    job, used = Job(), figures.setdefault("levers", {})
    for name in names:
        LEVERS[name].install(job, Use(used.setdefault(name, {})))
    return job
