"""Learns what a model of transformers does by running it without weights, on the meta device."""

from __future__ import annotations

import copy
import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ..architecture import Mixture, WeightSizes
from ..config_fields import Config, LeavesInterface, NotInTransformers, UnsupportedModel, trained_tokens
from ..kv_layout import KVShape
from ..outline import Outline
from ..rounding.formats import EXACT, Shape
from .attention import Call
from .building import first_line, without_weights
from .experts import expert_shapes, holds_experts, one_expert
from .interface_check import InterfaceCheck
from .watch import Watch

# Memory for each token is measured on this many. It overstates that of a longer chunk, which shares the fixed part.
_MEASURED_TOKENS, _FEW_TOKENS = 256, 4
_ANY_LENGTH = 1 << 24


@dataclass(frozen=True)
class Survey:
    """Modules and weights go by their names in the model."""

    outline: Outline
    calls: list[Call]
    used: set[str]  # the weights that text needs, so without a vision tower's
    layers: dict[str, dict[str, Shape]]  # in order, each with the weights that are needed only while it runs
    tables: set[str]  # the embeddings and the head, if their weights can wait on the host
    experts: list[str]  # the modules that hold them


def survey_config(config: Config, dtype: torch.dtype) -> Survey:
    return _survey(without_weights(config, dtype), dtype, _MEASURED_TOKENS)


def survey_model(model: Any) -> Survey:
    """On a copy of it. The working memory in its outline is not a chunk's."""
    with torch.device("meta"):
        twin = type(model)._from_config(copy.deepcopy(model.config), dtype=model.dtype, attn_implementation="eager")
    return _survey(twin.eval(), model.dtype, _FEW_TOKENS)


def _survey(model: Any, dtype: torch.dtype, tokens: int) -> Survey:
    family = model.config.model_type
    if model.config.is_encoder_decoder:
        raise NotInTransformers(f"this {family} model has an encoder, so it is not a causal language model")
    refusal = LeavesInterface if family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else NotInTransformers
    try:
        with torch.inference_mode(False), torch.no_grad():
            return _Surveyor(model, dtype).run(tokens)
    except UnsupportedModel as error:
        raise refusal(f"the runtime cannot run this {family} model: {error}") from error
    except Exception as error:  # a family may leave the interface in any way
        why = f"it fails on a cache and an attention of ours ({first_line(error)})"
        raise refusal(f"the runtime cannot run this {family} model: {why}") from error


class _Surveyor:
    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self._model, self._dtype, self._watch = model, dtype, Watch(model)
        self._names = {module: name for name, module in model.named_modules()}
        self._experts: dict[nn.Module, int] = {}  # with how many of them a token picks
        self._expert_token_bytes = 0
        for weight in model.parameters():
            self._watch.follow(weight)
        for module in filter(holds_experts, model.modules()):
            module.forward = functools.partial(self._all_pick_one_expert, module)

    def _all_pick_one_expert(self, module: nn.Module, x: Tensor, chosen: Tensor, _shares: Tensor) -> Tensor:
        watch, self._experts[module] = self._watch, chosen.shape[-1]
        total, weights = torch.zeros_like(x), {name: module.get_parameter(name)[0] for name in expert_shapes(module)}
        peak_before, watch.peak_bytes = watch.peak_bytes, watch.live_bytes
        one_expert(module, x.clone(), weights)
        if len(x) > 1:
            self._expert_token_bytes = math.ceil((watch.peak_bytes - watch.live_bytes) / len(x))
        watch.peak_bytes = max(peak_before, watch.peak_bytes)
        return total

    def run(self, tokens: int) -> Survey:
        model, watch = self._model, self._watch
        cache = InterfaceCheck(model, watch)
        with watch:
            first, one = cache.step(_FEW_TOKENS), cache.step(1)
            watch.called.clear()
            watch.peak_bytes = before = watch.live_bytes
            calls = cache.step(tokens)
        if not first == one == calls:
            raise UnsupportedModel("it attends in other ways from step to step")
        state_bytes = sum(state.nbytes for state in cache.states())
        attributes = (value for module in model.modules() for value in vars(module).values())
        if any(isinstance(each, Tensor) and _may_be_state(each) and watch.has_made(each) for each in attributes):
            raise UnsupportedModel("it keeps a state outside the cache")

        layers, tables = self._layers(), self._tables()
        mixture, expert_bytes = self._mixture()
        element, text = self._dtype.itemsize, model.config.get_text_config(decoder=True)
        layer_bytes = tuple(EXACT.packed_bytes(shapes, element) for shapes in layers.values())
        table_bytes = sum(weight.nbytes for weight in {model.get_submodule(name).weight for name in tables})
        moved = {model.get_parameter(f"{layer}.{name}") for layer, shapes in layers.items() for name in shapes}
        moved.update(model.get_submodule(name).weight for name in tables)
        moved.update(weight for module in self._experts for weight in module.parameters())
        fixed = [weight for weight in model.parameters() if watch.readers_of(weight) and weight not in moved]
        fixed_bytes = sum(each.nbytes for each in (*fixed, *model.buffers()))
        outline = Outline(
            family=model.config.model_type,
            vocabulary=model.get_input_embeddings().weight.shape[0],
            trained_tokens=_trained_tokens(text),
            weights=WeightSizes(layer_bytes, table_bytes, fixed_bytes, expert_bytes, len(self._experts)),
            mixture=mixture,
            kv_groups=tuple(_kv_groups(calls)),
            kept_kv=tuple(
                (sum(map(math.prod, call.attended)) * element, call.window) for call in calls if call.layer is None
            ),
            state_bytes=state_bytes,
            token_bytes=math.ceil((watch.peak_bytes - before) / tokens),
            expert_token_bytes=self._expert_token_bytes,
            attended_bytes=max((_attended_numbers(call) * element for call in calls), default=0),
            query_numbers=max((call.heads * call.size for call in calls), default=0),
            is_soft_capped=any(call.is_soft_capped for call in calls),
        )
        used = {name for name, weight in model.named_parameters(remove_duplicate=False) if watch.readers_of(weight)}
        return Survey(outline, calls, used, layers, tables, [self._names[module] for module in self._experts])

    def _layers(self) -> dict[str, dict[str, Shape]]:
        """They are the list of modules that holds the most weights."""
        readers_of = self._watch.readers_of
        lists = [module for module in self._model.modules() if isinstance(module, nn.ModuleList)]
        largest = set(max(lists, key=lambda each: sum(w.numel() for w in each.parameters() if readers_of(w))))
        ran = [module for module, _ in self._watch.called if module in largest]
        if len(set(ran)) != len(ran):
            raise UnsupportedModel("it runs a layer more than once in a step")
        of_experts = {weight for module in self._experts for weight in module.parameters()}

        def is_movable(layer: nn.Module, weight: Tensor) -> bool:
            is_matrix = weight.dim() > 1 and weight.dtype == self._dtype and weight not in of_experts
            return is_matrix and bool(paths := readers_of(weight)) and all(layer in path for path in paths)

        return {
            self._names[layer]: {name: tuple(w.shape) for name, w in layer.named_parameters() if is_movable(layer, w)}
            for layer in ran
        }

    def _tables(self) -> set[str]:
        head, looks_up_ids = self._model.get_output_embeddings(), (torch.long,)
        tables: set[Any] = {
            each for each, given in self._watch.called if isinstance(each, nn.Embedding) and given == looks_up_ids
        }
        if type(head) is nn.Linear:
            tables.add(head)
        outside = {each for each in tables if not any(isinstance(up, nn.ModuleList) for up in self._above(each))}
        readers = {each: self._watch.readers_of(each.weight) for each in outside}
        return {self._names[each] for each, paths in readers.items() if paths and all(p[-1] in outside for p in paths)}

    def _above(self, module: nn.Module) -> list[nn.Module]:
        parts = self._names[module].split(".")
        return [self._model.get_submodule(".".join(parts[:count])) for count in range(len(parts))]

    def _mixture(self) -> tuple[Mixture | None, int]:
        """With the bytes of one expert."""
        kinds = {
            (len(next(module.parameters())), chosen, *expert_shapes(module).items())
            for module, chosen in self._experts.items()
        }
        if len(kinds) > 1:
            raise UnsupportedModel("its layers have experts of different sizes")
        for experts, chosen, *shapes in kinds:
            return Mixture(experts, chosen, False), EXACT.packed_bytes(dict(shapes), self._dtype.itemsize)
        return None, 0


def _kv_groups(calls: list[Call]) -> list[KVShape]:
    """The layers whose KV we store, by its shape."""
    windows: dict[KVShape, list[int | None]] = {}
    for call in calls:
        if call.layer is not None:
            windows.setdefault(call.stored_as, []).append(call.window)
    return [replace(shape, windows=tuple(each)) for shape, each in windows.items()]


def _may_be_state(tensor: Tensor) -> bool:
    """Modules also keep the frequencies of RoPE, and offsets of positions."""
    return tensor.is_floating_point() and tensor.dim() > 1


def _attended_numbers(call: Call) -> int:
    return 2 * call.kv_heads * call.size if call.is_packed or call.is_soft_capped or call.layer is None else 0


def _trained_tokens(text: Any) -> int:
    tokens = getattr(text, "max_position_embeddings", None)
    if not isinstance(tokens, int) or tokens < 1:
        return _ANY_LENGTH
    rope = getattr(text, "rope_parameters", None) or {}
    return trained_tokens({"max_position_embeddings": tokens, "rope_parameters": rope})
