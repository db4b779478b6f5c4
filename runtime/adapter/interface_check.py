"""Runs steps of a model without weights, notes its calls of attention, and refuses one that leaves the interface.

With our cache a layer sees only its new keys, gets no mask, and takes the prompt in chunks. So nothing but attention
may read the keys or the mask, the mask must be causal, and a later chunk must read the state that the first has left.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers.cache_utils import DynamicCache
from transformers.masking_utils import AttentionMaskInterface
from transformers.modeling_utils import AttentionInterface

from ..config_fields import UnsupportedModel
from .attention import Call
from .switching import attention_named
from .watch import Watch, storage_of

_NAME = "alloclab_survey"
_FOLLOWED_OPTIONS = ("s_aux", "position_ids", "cache_position")  # the last two say nothing that attention needs

AttentionInterface.register(
    _NAME, lambda module, *args, **kwargs: module.alloclab_check.attend(module, *args, **kwargs)
)
AttentionMaskInterface.register(_NAME, lambda **options: options["config"].alloclab_mask(**options))


def step_inputs(model: Any, ids: Tensor, cache: DynamicCache, past: int) -> dict[str, Any]:
    """For the logits after ids [1, n], as `generate` asks for them. The cache's name differs by release and family."""
    names = inspect.signature(model.forward).parameters
    cache_name = next((name for name in ("cache", "past_key_values", "cache_params") if name in names), None)
    if cache_name is None:
        raise UnsupportedModel("it takes no cache")
    only_last = {"logits_to_keep": 1} if "logits_to_keep" in names else {}
    return {"input_ids": ids, cache_name: cache, "use_cache": True, **only_last, **positions(names, past, ids)}


def positions(names: Container[str], past: int, tokens: Tensor) -> dict[str, Tensor]:
    """For a `forward` with these parameters. Some families count from 0 in every call unless they are told."""
    if "position_ids" not in names:
        return {}
    numbers = torch.arange(past, past + tokens.shape[1], device="cpu")  # a table on the host may be looked up by them
    return {"position_ids": numbers.to(tokens.device, non_blocking=True)[None]}


class InterfaceCheck(DynamicCache):
    """It changes the model for good."""

    def __init__(self, model: Any, watch: Watch) -> None:
        super().__init__(config=model.config)
        self._model, self._watch, self._length = model, watch, 0
        self._calls: list[tuple[Call, Tensor]] = []  # each with the keys that it got
        self._masks: dict[int, tuple[Tensor, Any, int | None]] = {}  # by storage, with its function and its window
        self._updates: list[tuple[int, Tensor, Tensor]] = []
        self._expanded: tuple[tuple[Tensor, ...], tuple[Tensor, ...]] = (), ()  # by `expand_kv`: from what, to what
        for module in model.modules():
            module.alloclab_check = self
            if hasattr(module, "expand_kv"):
                module.expand_kv = functools.partial(self._expand, module.expand_kv)
        for config in (model.config, model.config.get_text_config(decoder=True)):
            config.alloclab_mask = self._mask

    def step(self, tokens: int) -> list[Call]:
        self._calls, self._updates = [], []
        states = list(self.states())
        for state in states:
            self._watch.follow(state)
        ids = torch.zeros(1, tokens, dtype=torch.long, device="meta")
        with attention_named(self._model, _NAME):
            self._model(**step_inputs(self._model, ids, self, self._length))
        self._length += tokens
        if not all(map(self._watch.readers_of, states)):
            raise UnsupportedModel("its recurrent layers forget the past when they are given several more tokens")
        if any(self._watch.readers_of(mask) for mask, *_ in self._masks.values()):
            raise UnsupportedModel("it works on its attention mask outside transformers' attention interface")
        if len(self._updates) > len(self._calls) or not (self._calls or any(True for _ in self.states())):
            raise UnsupportedModel("it does not attend through transformers' attention interface")
        return [call if self._has_one_reader(call, keys) else _left_to_transformers(call) for call, keys in self._calls]

    def states(self) -> Iterator[Tensor]:
        """Of layers with linear attention."""
        for layer in self.layers:
            states = [getattr(layer, name, None) for name in ("conv_states", "recurrent_states")]
            yield from (each for each in tree_leaves(states) if isinstance(each, Tensor))

    def _has_one_reader(self, call: Call, keys: Tensor) -> bool:
        updates = [kv for layer, *kv in self._updates if layer == call.layer]
        if len(updates) != 1 or any(map(self._watch.readers_of, updates[0])):
            return False
        return sum(storage_of(others) == storage_of(keys) for _, others in self._calls) == 1

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        with self._watch.paused():
            keys, values = (
                each.clone() for each in super().update(key_states, value_states, layer_idx, *args, **kwargs)
            )
        self._watch.follow(keys)
        self._watch.follow(values)
        self._updates.append((layer_idx, keys, values))
        return keys, values

    def _expand(self, expand: Callable[..., Any], *latent: Tensor) -> Any:
        with self._watch.paused():
            self._expanded = latent, expand(*latent)
        self._watch.follow(self._expanded[1][0])
        return self._expanded[1]

    def _mask(self, *, kv_length: int, mask_function: Any, local_size: int | None = None, **options: Any) -> Tensor:
        queries = options.get("q_length") or len(options["cache_position"])
        with self._watch.paused():
            mask = torch.empty(1, 1, queries, kv_length, dtype=options["dtype"], device="meta")
        self._watch.follow(mask)
        self._masks[storage_of(mask)] = mask, mask_function, local_size
        return mask

    def attend(
        self, module: Any, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Any, **options: Any
    ) -> tuple[Tensor, None]:
        if not isinstance(attention_mask, Tensor) or storage_of(attention_mask) not in self._masks:
            raise UnsupportedModel("its attention takes a mask of its own making")
        _, mask_function, window = self._masks[storage_of(attention_mask)]
        with self._watch.paused():
            _require_causal(mask_function, window)
        for name, value in options.items():
            if isinstance(value, Tensor) and name not in _FOLLOWED_OPTIONS:
                raise UnsupportedModel(f"its attention also takes {name}")
        if (sinks := options.get("s_aux")) is not None:
            sinks.clone()  # so that they count as read
        is_latent = _are_same(self._expanded[1], (keys, values))
        given = self._expanded[0] if is_latent else (keys, values)
        layer = next((index for index, *kv in self._updates if _are_same(kv, given)), None)
        size = -(-max(queries.shape[3], values.shape[3]) // 8) * 8
        call = Call(
            heads=queries.shape[1],
            size=size,
            kv_heads=keys.shape[1],
            window=window,
            is_soft_capped=bool(options.get("softcap")),
            has_sinks=sinks is not None,
            attended=(_heads_of(keys), _heads_of(values)),
            latent=(_heads_of(given[0]), _heads_of(given[1])) if is_latent else None,
            layer=layer,
        )
        self._calls.append((call, keys))
        return queries.new_empty(1, queries.shape[2], queries.shape[1], values.shape[3]), None


def _left_to_transformers(call: Call) -> Call:
    return replace(call, layer=None, latent=None)


def _heads_of(tensor: Tensor) -> tuple[int, int]:
    return tensor.shape[1], tensor.shape[3]


def _are_same(some: Any, others: Any) -> bool:
    return [id(each) for each in some] == [id(each) for each in others]


def _require_causal(mask_function: Any, window: int | None) -> None:
    """One query must see itself and its window, and nothing else."""
    query = 2 * (window or 1) + 5
    keys, zero = torch.arange(query + 3, device="cpu"), torch.zeros((), dtype=torch.long, device="cpu")
    expected = (keys <= query) & (keys > query - (window or query + 1))
    try:
        is_causal = torch.equal(mask_function(zero, zero, zero + query, keys), expected)
    except (RuntimeError, IndexError):  # it depends on tensors of the model's
        is_causal = False
    if not is_causal:
        raise UnsupportedModel("its attention mask is neither causal nor a sliding window")
