"""All that alloclab knows of one lever. The parent process imports every lever, so none imports torch at its top."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .job import Job, Use
from .keys import written_as

Found = Mapping[str, Any]  # what a lever found in a job, as the fields of a result's `LeverUse`
CHUNK_TOKENS = 1024  # of a loss that is computed in chunks

Edit = tuple[str, list[str]]  # where the lines go, and the lines

_REASONS = {
    "no_optimizer": "it needs a torch.optim.Optimizer over the parameters of an nn.Module, and the job made none",
    "already": "the job does this already",
    "other_optimizer": "it does not apply to {name}",
}


@dataclass(frozen=True)
class Lever:
    summary: str  # one line, for the manual
    install: Callable[[Job, Use], None]  # inside the job
    edit: Callable[[Found], Edit]  # the lines that do exactly the same when they are written into the job
    # The most that it can save, as a share of each of these: activations, logits, evaluation_activations,
    # optimizer_state, optimizer_temporaries, and in inference weights and vae_activations.
    # Levers that act on one kind do not add up.
    saves: Mapping[str, float]
    halvings: int = 0  # of the batch. Each also halves what the other levers leave of activations and logits
    changes_results: bool = False
    replaces: tuple[str, ...] = ()  # the levers that it leaves nothing to do
    reasons: Mapping[str, str] = field(default_factory=dict)  # for doing nothing, by the codes of its own
    side_effects: Mapping[str, str] = field(default_factory=dict)  # that change the results, by the field that says so

    def lines_for(self, use: Found) -> Edit:
        return written_as(use.get("keys_in"), use["keys"]) if "keys" in use else self.edit(use)

    def why_unchanged(self, use: Found) -> str:
        words = {**_REASONS, **self.reasons}.get(use.get("how", ""), "it found nothing to change")
        return words.format(name=use.get("name"), model=use.get("model"))

    def side_effect_of(self, use: Found) -> str:
        return "; ".join(words for name, words in self.side_effects.items() if use.get(name))


def in_arguments(use: Found, **arguments: Any) -> Edit:
    """Of a Trainer, in the form in which the job gives them."""
    return written_as(use.get("keys_in"), {use.get("section", "") + name: each for name, each in arguments.items()})


def after_the_model(use: Found, lines: list[str]) -> Edit:
    return f"once `model`, the {use.get('model')}, is made, before it is wrapped or compiled", lines
