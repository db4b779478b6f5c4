"""What sizing must know of a model whose layers are transformers' own. `adapter/survey.py` finds it out."""

from __future__ import annotations

from dataclasses import dataclass

from .architecture import Mixture, WeightSizes
from .config_fields import UnsupportedModel
from .kv_layout import KVShape
from .rounding.formats import EXACT, WeightFormat
from .settings import Settings

UNPACKED_KEYS = 4096  # at a time, where KV is not stored as a fused kernel takes it
SCORES = 1 << 24  # at a time, where no fused kernel takes the case


@dataclass(frozen=True)
class Outline:
    family: str
    vocabulary: int
    trained_tokens: int
    weights: WeightSizes
    mixture: Mixture | None
    kv_groups: tuple[KVShape, ...]
    kept_kv: tuple[tuple[int, int | None], ...]  # the bytes of a token, and the window, where transformers keeps KV
    state_bytes: int  # of layers with linear attention
    token_bytes: int  # the most that is live at once in a step, outside attention, for each of its tokens
    expert_token_bytes: int  # the same within one expert
    attended_bytes: int  # of one key and value, as a kernel takes them, where that is not how they are stored
    query_numbers: int  # of one token, in the widest layer
    is_soft_capped: bool

    checkpoint_format = EXACT

    @property
    def layers(self) -> int:
        return len(self.weights.layer_bytes)

    @property
    def experts(self) -> int:
        return self.mixture.experts if self.mixture else 0

    def weight_format(self, name: str) -> WeightFormat:
        if name != "exact":
            raise UnsupportedModel(f"{self._runs_unchanged}, so its weights cannot be rounded: use weight_format=exact")
        return EXACT

    def require_settings(self, settings: Settings) -> None:
        if settings.works_by_layer:
            raise UnsupportedModel(
                f"{self._runs_unchanged}, which take a chunk at a time: use streaming or gpu_only, and not "
                f"{settings.schedule}"
            )
        if settings.compile:
            raise UnsupportedModel(f"{self._runs_unchanged}, which are not compiled: leave out compile")
        for shape in self.kv_groups:
            shape.require_format(settings.kv_format)

    @property
    def _runs_unchanged(self) -> str:
        return f"this {self.family} model runs through transformers' own layers"
