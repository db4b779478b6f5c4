"""Changes a rehearsed job from outside, to show what an edit would give. A lever is one file, and a line here."""

from __future__ import annotations

from typing import TYPE_CHECKING

from . import (
    adam8bit,
    autocast,
    checkpointing,
    fused_loss,
    lean_optimizer,
    micro_batch,
    offload_activations,
    offload_weights,
    tiled_vae,
)
from .job import Job, Use
from .lever import Lever
from .survey import survey

if TYPE_CHECKING:
    from ..hooks import Hooks

# Least intrusive first, which is the order in which they are tried.
LEVERS = {
    "lean_optimizer": lean_optimizer.LEVER,
    "fused_loss": fused_loss.LEVER,
    "micro_batch": micro_batch.LEVER,
    "checkpointing": checkpointing.LEVER,
    "offload_activations": offload_activations.LEVER,
    "autocast": autocast.LEVER,
    "adam8bit": adam8bit.LEVER,
    "offload_weights": offload_weights.LEVER,
    "tiled_vae": tiled_vae.LEVER,
}
# Also micro_batch_4 and so on, each of which halves the batch once more.
ALL_LEVERS = LEVERS | micro_batch.FURTHER
_UNKNOWN = Lever("", install=lambda *_: None, edit=lambda _: ("", []), saves={})


def stored_lever(name: str) -> Lever:
    """For a name in a result, which a later release may have written."""
    return ALL_LEVERS.get(name, _UNKNOWN)


def apply_levers(hooks: Hooks) -> Job | None:
    """Inside the job. What each finds goes into the figures."""
    if hooks.settings.measured and not hooks.settings.levers:
        return None
    job = Job(hooks)
    for name in hooks.settings.levers:
        ALL_LEVERS[name].install(job, Use(hooks.figures.setdefault("levers", {}).setdefault(name, {}), job.origin))
    if not hooks.settings.measured:
        survey(job, hooks.figures)
    return job
