"""Our KV cache behind transformers' interfaces for a cache and for attention."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NoReturn

from torch import Tensor
from transformers.cache_utils import DynamicCache
from transformers.modeling_utils import AttentionInterface

from ..attention import Attention
from ..holder import Holder
from ..kv_cache import KVCache
from ..kv_layout import KVLayout
from ..outline import UNPACKED_KEYS
from ..settings import Settings
from .attention import AnyAttention, Call
from .survey import Survey
from .switching import attention_named, ropes_by_length, seeing_ahead

_NAME = "alloclab"  # no mask is registered for it, so transformers makes none
_stepping: ContextVar[OffloadedCache] = ContextVar("stepping")


def _attend(*args: Any, **options: Any) -> tuple[Tensor, None]:
    if (cache := _stepping.get(None)) is None:
        raise RuntimeError("a model cannot serve two threads at once while one of them uses an offloaded cache")
    return cache.attend(*args, **options), None


AttentionInterface.register(_NAME, _attend)


class OffloadedCache(DynamicCache):
    """For one sequence. transformers' own layers of it keep the states of linear attention, and any KV that more than
    one call of attention reads."""

    is_compileable = is_croppable = False  # pyright: ignore[reportAssignmentType, reportIncompatibleMethodOverride]

    def __init__(self, model: Any, survey: Survey, holder: Holder, settings: Settings, max_tokens: int) -> None:
        super().__init__(config=model.config)
        self.model, self.settings, self.max_tokens = model, settings, max_tokens
        self._calls, self._dtype, self._ropes = survey.calls, holder.dtype, ropes_by_length(model)
        by_shape = {
            replace(shape, windows=()): KVCache(holder, KVLayout(shape, settings, max_tokens, holder.dtype.itemsize))
            for shape in survey.outline.kv_groups
        }
        self.caches = list(by_shape.values())
        # For a layer of transformers' cache, ours and its index there.
        self._places: dict[int, tuple[KVCache, int]] = {}
        for call in self._calls:
            if call.layer is not None:
                cache = by_shape[call.stored_as]
                self._places[call.layer] = cache, sum(other is cache for other, _ in self._places.values())
        self.reset()

    def reset(self) -> None:
        """Empties it, for another sequence."""
        self.layers = DynamicCache(config=self.model.config).layers
        for cache in self.caches:
            cache.clear()
        self.length, self._is_whole = 0, True
        self._lengths = dict.fromkeys(self._places, 0)  # within a step, a layer is ahead once it has been updated
        self._new: tuple[Tensor, Tensor] | None = None

    def chunks(self, tokens: int) -> Iterator[slice]:
        """Of that many more tokens. Run the model once on each, before you ask for the next."""
        if not self._is_whole:
            raise RuntimeError("this cache's last step did not finish, so it is incomplete: call its reset()")
        if (length := self.length + tokens) > self.max_tokens:
            raise ValueError(
                f"the sequence would have {length} tokens, and this cache has max_tokens={self.max_tokens}"
            )
        return (
            slice(start, min(start + self.settings.chunk, tokens)) for start in range(0, tokens, self.settings.chunk)
        )

    @contextmanager
    def step(self, chunk: slice, tokens: int) -> Iterator[None]:
        """Inside, run the model once on this chunk of that many tokens."""
        count, self._is_whole, self._left = chunk.stop - chunk.start, False, iter(self._calls)
        with ExitStack() as stack:
            stack.callback(_stepping.reset, _stepping.set(self))
            stack.enter_context(attention_named(self.model, _NAME))
            stack.enter_context(seeing_ahead(self._ropes, tokens - chunk.stop))
            for cache in self.caches:
                stack.enter_context(cache.step(count))
            yield
        if next(self._left, None):
            raise RuntimeError("the model did not attend through this cache in every layer")
        self.length, self._is_whole = self.length + count, True

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if _stepping.get(None) is not self:
            raise RuntimeError("give an offloaded cache to the model that it was made for, and not to a part of that")
        if layer_idx not in self._places:
            return super().update(key_states, value_states, layer_idx, *args, **kwargs)
        self._lengths[layer_idx] += key_states.shape[2]
        self._new = key_states, value_states
        return self._new

    def attend(
        self,
        module: Any,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        attention_mask: object,
        scaling: float | None = None,
        **options: Any,
    ) -> Tensor:
        """Each [1, heads, tokens, size] -> [1, tokens, heads, size]"""
        call = next(self._left)
        unpack = functools.partial(call.unpack, module) if call.is_packed else None
        kind = functools.partial(AnyAttention, unpack=unpack, cap=options.get("softcap"), sinks=options.get("s_aux"))
        q = call.queries(queries, scaling).to(self._dtype)
        if call.layer is None:
            attended = self._attend_over_given(call, kind, q, keys, values)
        else:
            assert self._new is not None
            (cache, index), kv, self._new = self._places[call.layer], call.pack(*self._new), None
            attended = cache.attend(index, q, kv.to(self._dtype), kind)
        return attended.view(1, *q.shape)[..., : values.shape[3]].to(queries.dtype).contiguous()

    def _attend_over_given(
        self, call: Call, kind: Callable[..., Attention], q: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        past = keys.shape[2] - len(q)
        attention = kind(q, past, call.window)
        starts = [*range(0, past, UNPACKED_KEYS), past]
        for start, stop in zip(starts, [*starts[1:], None], strict=True):
            attention.add(call.pack(keys[:, :, start:stop], values[:, :, start:stop]).to(self._dtype), start)
        return attention.result()

    def get_seq_length(self, layer_idx: int = 0) -> int:
        if layer_idx in self._places:
            return self._lengths[layer_idx]
        has_keys = layer_idx < len(self.layers) and getattr(self.layers[layer_idx], "keys", None) is not None
        return super().get_seq_length(layer_idx) if has_keys else self.length

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise ValueError(
            "an offloaded cache holds one sequence, which only grows. It cannot be copied or cut back, and so serves "
            "neither beams nor assisted decoding"
        )

    crop = reorder_cache = batch_repeat_interleave = batch_select_indices = __deepcopy__ = _refuse  # pyright: ignore
