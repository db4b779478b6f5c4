"""torchvision's detectors choose their regions by scores that nobody computed. They get those of a trained model.

values/host_values.py answers its operator `nms`.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ...devices.patching import Arguments, Original, wrap
from ..values.value_store import Certainty, certainty_of
from .parts import Parts

RELEASES = ("torchvision 0.29.1",)

_MOST_MATCHES = 256  # twice what the heads sample of an image's foreground


def install(parts: Parts) -> None:
    if not parts.shapes_only:
        return

    @wrap("torchvision.models.detection._utils:Matcher.__call__", by_name=["match_quality_matrix"], lazily=True)
    def match_as_if_trained(match: Original, arguments: Arguments) -> Tensor:
        """Enough objects, and enough background, for a sampler to fill both its quotas."""
        matches = match()
        if not matches.is_cuda or certainty_of(arguments["match_quality_matrix"]) > Certainty.GUESSED:
            return matches
        parts.hooks.found("trained_detector")
        chosen = torch.full(matches.shape, arguments["self"].BELOW_LOW_THRESHOLD, device="cpu")
        chosen[: min(len(chosen) // 2, _MOST_MATCHES)] = 0
        return matches.copy_(chosen)
