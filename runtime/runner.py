"""What takes an engine's tokens through a model, and the one that does so for the families that are written out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from . import concat, layerwise, streaming
from .graph_decoder import GraphDecoder, token_sample
from .job import Job
from .kv_cache import KVCache
from .kv_layout import KVLayout
from .layer import Halves
from .model import Model
from .rounding import reference
from .settings import Settings

_PREFILL = {
    "layerwise": layerwise.prefill,
    "streaming": streaming.prefill,
    "concat": concat.prefill,
    "gpu_only": streaming.prefill,
}


class Runner(Protocol):
    """`prefill` and `extend` take ids [n], and return the logits [vocabulary] that follow the last."""

    caches: Sequence[KVCache]  # one for each shape of KV
    graphs: int  # that one new token replays
    lacks_kernels: bool  # whether it would replay graphs, if Triton's kernels had passed their check

    @property
    def length(self) -> int: ...

    def prefill(self, ids: Tensor) -> Tensor: ...

    def extend(self, ids: Tensor) -> Tensor: ...


class WrittenOutRunner:
    def __init__(self, model: Model, settings: Settings, max_tokens: int, progress: Callable[[float], None]) -> None:
        if settings.compile:
            model.unpack_weights()
        shapes = model.architecture
        cache = KVCache(model, KVLayout(*shapes.kv_groups, settings, max_tokens, model.dtype.itemsize, shapes.hidden))
        self._job = Job(model, cache, settings, Halves.compiled() if settings.compile else Halves(), progress)
        wants_graphs = settings.wants_graphs and model.can_be_captured
        self._decoder = _graph_decoder(model, cache) if wants_graphs else None
        self.lacks_kernels = wants_graphs and self._decoder is None
        self.caches: Sequence[KVCache] = [cache]
        self.graphs = self._decoder.graphs.count if self._decoder else 0

    @property
    def length(self) -> int:
        return self._job.cache.length

    def prefill(self, ids: Tensor) -> Tensor:
        self._job.cache.clear()
        self._job.model.set_length(len(ids))
        return self._job.model.logits(_PREFILL[self._job.settings.schedule](self._job, ids))

    def extend(self, ids: Tensor) -> Tensor:
        self._job.model.set_length(self.length + len(ids))
        if self._decoder and len(ids) == 1:
            return self._decoder.decode(ids)
        return self._job.model.logits(streaming.prefill(self._job, ids))


def _graph_decoder(model: Model, cache: KVCache) -> GraphDecoder | None:
    """None where Triton's kernels fail their check, which warns."""
    if reference in (model.kernels, cache.format.kernels):
        return None
    kernels = model.choose_kernels(token_sample(model, cache))
    return None if kernels is reference else GraphDecoder(model, cache, kernels)
