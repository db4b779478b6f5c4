"""torchvision's detectors choose their regions by scores that nobody computed. They get those of a trained model."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..hooks import Hooks
from ..values.value_store import Certainty, certainty_of
from .wrapping import Arguments, wrap

_MOST_MATCHES = 256  # twice what the heads sample of an image's foreground


def install(hooks: Hooks) -> None:
    module = "torchvision.models.detection._utils"
    wrap(hooks, module, "Matcher.__call__", ("match_quality_matrix",), functools.partial(_match, hooks))


def _match(hooks: Hooks, match: Callable[[], Any], arguments: Arguments) -> Tensor:
    """Enough objects, and enough background, for a sampler to fill both its quotas."""
    matches = match()
    if not matches.is_cuda or certainty_of(arguments["match_quality_matrix"]) > Certainty.GUESSED:
        return matches
    hooks.found("trained_detector")
    chosen = torch.full(matches.shape, arguments["self"].BELOW_LOW_THRESHOLD, device="cpu")
    chosen[: min(len(chosen) // 2, _MOST_MATCHES)] = 0
    return matches.copy_(chosen)
