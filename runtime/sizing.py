"""How much KV, and how many layers and experts, can stay on the card. Plain arithmetic on the config, never on the
allocator, so that every allocator is given the same work."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from . import working_memory
from .architecture import Architecture, WeightSizes
from .kv_layout import KVLayout
from .outline import Outline
from .rounding.formats import WeightFormat
from .settings import Settings

WEIGHT_SLOTS = 2
_SLACK_BYTES = 128 << 20  # library workspaces, and an allocator's rounding


@dataclass(frozen=True)
class Sizing:
    architecture: Architecture | Outline
    settings: Settings
    max_tokens: int
    element_bytes: int
    num_gpu_layers: int | None = None  # None: all layers on the card, the embedding and head too
    weight_format: str = "exact"
    num_gpu_experts: int = 0  # of each layer

    @cached_property
    def layouts(self) -> list[KVLayout]:
        """One for each shape of KV."""
        shapes = self.architecture
        sizes = self.max_tokens, self.element_bytes, shapes.hidden if isinstance(shapes, Architecture) else 0
        return [KVLayout(shape, self.settings, *sizes) for shape in shapes.kv_groups]

    @property
    def kept_as(self) -> WeightFormat:
        return self.architecture.weight_format(self.weight_format)

    @property
    def total_blocks(self) -> int:
        return math.ceil(self.max_tokens / self.settings.block_size)

    @property
    def resident_kv_bytes(self) -> int:
        return sum(layout.resident_bytes for layout in self.layouts)

    @property
    def host_kv_bytes(self) -> int:
        return sum(layout.host_bytes for layout in self.layouts)

    @cached_property
    def _weights(self) -> WeightSizes:
        shapes = self.architecture
        return shapes.weights if isinstance(shapes, Outline) else shapes.weight_sizes(self.kept_as, self.element_bytes)

    @property
    def host_weight_bytes(self) -> int:
        weights = self._weights
        experts = weights.expert_layers * (self.architecture.experts - self.num_gpu_experts) * weights.expert_bytes
        if self.num_gpu_layers is None:
            return experts
        return experts + sum(weights.layer_bytes[self.num_gpu_layers :]) + weights.table_bytes

    @property
    def device_weight_bytes(self) -> int:
        """With the rings that the others pass through."""
        shapes, weights = self.architecture, self._weights
        layers = sum(weights.layer_bytes)
        if self.num_gpu_layers is not None:
            layers += WEIGHT_SLOTS * max(weights.layer_bytes)
        experts = weights.expert_layers * shapes.experts
        if shapes.mixture and self.num_gpu_experts < shapes.experts:
            experts += shapes.mixture.slots
        whole = layers + experts * weights.expert_bytes + weights.table_bytes + weights.fixed_bytes
        return whole - self.host_weight_bytes

    @property
    def device_bytes(self) -> int:
        """An upper estimate of what an allocator must be given."""
        weights, kv = self.device_weight_bytes, sum(layout.device_bytes for layout in self.layouts)
        return weights + weights // 200 + kv + self._working_bytes + _SLACK_BYTES

    @property
    def _working_bytes(self) -> int:
        shapes, settings = self.architecture, self.settings
        if isinstance(shapes, Outline):
            return working_memory.of_outline(shapes, self.layouts, settings, self.max_tokens, self.element_bytes)
        (kv,), has_graphs = self.layouts, settings.wants_graphs and self.num_gpu_layers is None
        graphs = working_memory.of_graphs(shapes, kv) if has_graphs else 0
        return working_memory.of_architecture(shapes, kv, self.kept_as) + graphs

    @property
    def uneven_routing_bytes(self) -> int:
        """The most that one expert works in: when all of a chunk's tokens pick it."""
        shapes, tokens = self.architecture, min(self.settings.chunk, self.max_tokens)
        if isinstance(shapes, Outline):
            return tokens * shapes.expert_token_bytes
        return tokens * (2 * shapes.mlp + 2 * shapes.hidden) * self.element_bytes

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
