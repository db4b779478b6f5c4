"""Changes a rehearsed job from outside, to show what an edit would give.

Each lever does exactly what its lines in experiments/cures/lines.py do, and records what it found.
"""

from __future__ import annotations

from ..hooks import Hooks
from . import adam8bit, autocast, checkpointing, lean_optimizer, offload_activations
from .job import Job, Use

_LEVERS = {
    "lean_optimizer": lean_optimizer,
    "checkpointing": checkpointing,
    "offload_activations": offload_activations,
    "autocast": autocast,
    "adam8bit": adam8bit,
}


def install(hooks: Hooks) -> None:
    if not hooks.settings.levers:
        return
    job, used = Job(), hooks.figures.setdefault("levers", {})
    for name in hooks.settings.levers:
        _LEVERS[name].install(job, Use(used.setdefault(name, {})))
