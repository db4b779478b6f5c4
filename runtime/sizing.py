"""How much KV, and how many layers and experts, can stay on the card. Plain arithmetic on the config, never on the
allocator, so that every allocator is given the same work."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from .architecture import Architecture
from .kv_layout import KVLayout
from .rounding.formats import MATRICES, WeightFormat
from .settings import Settings

WEIGHT_SLOTS = 2
_SLACK_BYTES = 128 << 20  # library workspaces, and an allocator's rounding
_ROUNDING_BYTES = 64 << 20  # what a caching allocator keeps of the temporaries that round weights
_CONCAT_HIDDEN_STATES = 20


@dataclass(frozen=True)
class Sizing:
    architecture: Architecture
    settings: Settings
    max_tokens: int
    element_bytes: int
    num_gpu_layers: int | None = None  # None: all layers on the card, the embedding and head too
    weight_format: str = "exact"
    num_gpu_experts: int = 0  # of each layer

    @cached_property
    def kv(self) -> KVLayout:
        return KVLayout(self.architecture, self.settings, self.max_tokens, self.element_bytes)

    @property
    def kept_as(self) -> WeightFormat:
        return self.architecture.weight_format(self.weight_format)

    @property
    def total_blocks(self) -> int:
        return math.ceil(self.max_tokens / self.settings.block_size)

    @property
    def resident_kv_bytes(self) -> int:
        return self.kv.resident_bytes

    @property
    def host_kv_bytes(self) -> int:
        return self.kv.host_bytes

    @property
    def _layer_bytes(self) -> int:
        return self.kept_as.packed_bytes(self.architecture.layer_shapes(), self.element_bytes)

    @property
    def _expert_bytes(self) -> int:
        return self.kept_as.packed_bytes(self.architecture.mlp_shapes(), self.element_bytes)

    @property
    def host_weight_bytes(self) -> int:
        shapes = self.architecture
        experts = shapes.layers * (shapes.experts - self.num_gpu_experts) * self._expert_bytes
        if self.num_gpu_layers is None:
            return experts
        layers = (shapes.layers - self.num_gpu_layers) * self._layer_bytes
        return experts + layers + shapes.table_parameters * self.element_bytes

    @property
    def device_weight_bytes(self) -> int:
        """With the rings that the others pass through."""
        shapes = self.architecture
        layers = shapes.layers + (0 if self.num_gpu_layers is None else WEIGHT_SLOTS)
        experts = shapes.layers * shapes.experts
        if shapes.mixture and self.num_gpu_experts < shapes.experts:
            experts += shapes.mixture.slots
        others = (shapes.table_parameters + shapes.hidden) * self.element_bytes
        return layers * self._layer_bytes + experts * self._expert_bytes + others - self.host_weight_bytes

    @property
    def device_bytes(self) -> int:
        """An upper estimate of what an allocator must be given."""
        weights = self.device_weight_bytes
        working = self._activation_bytes() + self._widened_bytes()
        return weights + weights // 200 + self.kv.device_bytes + working + _SLACK_BYTES

    def _activation_bytes(self) -> int:
        shapes, settings = self.architecture, self.settings
        if settings.schedule == "layerwise":
            # A chunk's attention is in parts only under a window. Tokens that are appended always need that.
            chunks = self._chunk_bytes(settings.chunk, any(shapes.windows)), self._chunk_bytes(settings.step_tokens)
            angles = self.max_tokens * 2 * shapes.head_size * self.element_bytes * (2 if shapes.is_gemma else 1)
            return max(chunks) + angles + (0 if settings.borrow_kv else self.kv.hidden_bytes)
        chunk = self._chunk_bytes(settings.chunk)
        if settings.schedule == "concat":
            widest = max(shapes.hidden, shapes.heads * shapes.head_size)
            states = _CONCAT_HIDDEN_STATES * self.max_tokens * widest * self.element_bytes
            tables = max(shapes.trained_tokens, self.max_tokens) * shapes.head_size * 4 * (2 if shapes.is_gemma else 1)
            return chunk + states + tables
        return chunk

    def _chunk_bytes(self, tokens: int, merges: bool = True) -> int:
        """A chunk's temporaries are never all live at once, but a caching allocator may keep a block for each."""
        shapes = self.architecture
        queries, kv = shapes.heads * shapes.head_size, math.prod(shapes.kv_shape)
        numbers, floats = 2 * shapes.mlp + 3 * shapes.hidden + 3 * (queries + kv), 2 * queries if merges else 0
        if shapes.is_gemma:  # its activation is not in place
            numbers += shapes.mlp
        if shapes.mixture:  # all tokens may pick one expert
            numbers, floats = numbers + 2 * shapes.hidden, floats + 2 * shapes.experts
        if not self.kv.is_exact:  # turned, and on its way to codes
            numbers, floats = numbers + queries + kv, floats + kv
        return min(tokens, self.max_tokens) * (numbers * self.element_bytes + floats * 4)

    def _widened_bytes(self) -> int:
        """Exact copies of rounded numbers, for a chunk to work with."""
        shapes = self.architecture
        total = 0 if self.kv.is_exact else self.kv.widened_tokens * self.kv.exact_token_bytes
        if self.kept_as.rounding:
            matrices = shapes.layer_shapes() | shapes.mlp_shapes()
            total += sum(math.prod(matrices[name]) for name in MATRICES) * self.element_bytes + _ROUNDING_BYTES
        return total

    @property
    def uneven_routing_bytes(self) -> int:
        """The most that one expert works in: when all of a chunk's tokens pick it."""
        numbers = 2 * self.architecture.mlp + 2 * self.architecture.hidden
        return min(self.settings.chunk, self.max_tokens) * numbers * self.element_bytes

    def placed(
        self,
        room_bytes: int,
        *,
        offload_weights: bool = False,
        layers: int | None = None,
        blocks: int | None = None,
        experts: int | None = None,
    ) -> Sizing:
        """A count that is None becomes the most that fits. Every token reads all layers and all KV but few experts,
        so experts get what is left."""
        shapes, settings = self.architecture, replace(self.settings, borrow_kv=False)
        sizing = replace(
            self, settings=settings, num_gpu_layers=None, num_gpu_experts=min(experts or 0, shapes.experts)
        )
        sizing = sizing.with_blocks(blocks or 0)
        if offload_weights and layers is None:
            sizing = sizing.with_most_layers(room_bytes)
        elif offload_weights and layers is not None:
            sizing = replace(sizing, num_gpu_layers=min(layers, shapes.layers))
        sizing = sizing.with_most_blocks(room_bytes) if blocks is None else sizing._borrowing_to_fit(room_bytes)
        return sizing.with_most_experts(room_bytes) if experts is None else sizing

    def with_blocks(self, count: int) -> Sizing:
        count = self.total_blocks if self.settings.schedule == "gpu_only" else min(count, self.total_blocks)
        return replace(self, settings=replace(self.settings, num_gpu_blocks=count))

    def _borrowing_to_fit(self, room_bytes: int) -> Sizing:
        """`layerwise` can prefill in the memory of resident KV. That costs host RAM and copies, so it is done only
        where it makes the job fit."""
        if self.settings.schedule != "layerwise" or self.device_bytes <= room_bytes:
            return self
        borrowing = replace(self, settings=replace(self.settings, borrow_kv=True))
        return borrowing if borrowing.device_bytes <= room_bytes else self

    def with_most_blocks(self, room_bytes: int) -> Sizing:
        return _most(lambda count: self.with_blocks(count)._borrowing_to_fit(room_bytes), self.total_blocks, room_bytes)

    def with_most_layers(self, room_bytes: int) -> Sizing:
        if (whole := replace(self, num_gpu_layers=None)).device_bytes <= room_bytes:
            return whole
        return _most(lambda count: replace(self, num_gpu_layers=count), self.architecture.layers, room_bytes)

    def with_most_experts(self, room_bytes: int) -> Sizing:
        return _most(lambda count: replace(self, num_gpu_experts=count), self.architecture.experts, room_bytes)


def _most(with_count: Callable[[int], Sizing], total: int, room_bytes: int) -> Sizing:
    """With the highest count that fits, or with 0. Memory rises with the count, but all may need less than most."""
    if (whole := with_count(total)).device_bytes <= room_bytes:
        return whole
    too_many = bisect.bisect_left(range(total), True, key=lambda count: with_count(count).device_bytes > room_bytes)
    return with_count(max(too_many - 1, 0))
