"""A model of transformers with its weights where we want them: on the card, or waiting on the host."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoint import RandomWeights, Weights
from ..config_fields import Config
from ..experts import load_experts
from ..holder import Holder
from ..kv_cache import KVCache
from ..model import Placement
from ..offloaded_model import head_in_pieces
from ..packing import Packing
from ..ring import Prefetch
from ..rounding.formats import EXACT
from ..rounding.rounded import Matrix
from ..settings import Settings
from ..sizing import WEIGHT_SLOTS
from ..stored_names import Key
from .building import from_checkpoint, without_weights
from .cache import OffloadedCache
from .experts import expert_shapes, one_expert
from .interface_check import step_inputs
from .survey import Survey


class AdaptedModel(Holder):
    def __init__(self, config: Config, survey: Survey, folder: Path | None, placement: Placement, seed: int) -> None:
        super().__init__(placement.device, placement.dtype, placement.triton)
        self.architecture, self.survey = survey.outline, survey
        self._random = None if folder else RandomWeights(self.device, seed)
        self._packed: list[Tensor] = []  # the layers on the host
        self._placed: dict[Tensor, Tensor] = {}  # what each of transformers' weights has become
        if folder:
            self.module = from_checkpoint(config, folder, self.dtype, survey.used)
        else:
            self.module = without_weights(config, self.dtype)
            _make_buffers(self.module)
        with torch.inference_mode():
            self._load(placement)

    def _load(self, placement: Placement) -> None:
        self._load_experts(placement.num_gpu_experts)
        on_host = set()
        if placement.num_gpu_layers is not None:
            self._ring = self.ring_of(WEIGHT_SLOTS, max(self.architecture.weights.layer_bytes))
            self._offload_layers(list(self.survey.layers)[placement.num_gpu_layers :])
            on_host = self._offload_tables()
        for name, weight in self.module.named_parameters():
            if weight not in self._placed:
                shape = weight.shape if name in self.survey.used else (0,)
                self._placed[weight] = torch.empty(shape, dtype=weight.dtype, device=self.device)
                if name in self.survey.used:
                    self._weights_in([""]).fill(self._placed[weight], Key(name, 0))
        for module in self.module.modules():
            module._parameters.update(
                {name: self._placed[w] for name, w in module._parameters.items() if w is not None}
            )
            if module not in on_host:
                module._buffers.update(
                    {name: b.to(self.device) for name, b in module._buffers.items() if b is not None}
                )
        self._placed.clear()

    def _weights_in(self, modules: Sequence[str]) -> Weights:
        return self._random or _Loaded([self.module.get_submodule(name) for name in modules])

    def _load_experts(self, staying: int) -> None:
        if not (mixture := self.architecture.mixture):
            return
        modules = [self.module.get_submodule(name) for name in self.survey.experts]
        packing = Packing(expert_shapes(modules[0]), EXACT, self.dtype, None)
        weights = self._weights_in(self.survey.experts)
        loaded = load_experts(self, mixture, packing, weights, len(modules), staying)
        for module, experts in zip(modules, loaded, strict=True):
            experts.expert = functools.partial(one_expert, module)
            module.forward = experts.apply
            self._leave_out(*module.parameters())

    def _leave_out(self, *weights: Tensor) -> None:
        """A family may still ask one for its dtype and device."""
        self._placed |= {weight: torch.empty(0, dtype=weight.dtype, device=self.device) for weight in weights}

    def _offload_layers(self, names: list[str]) -> None:
        packings = [Packing(self.survey.layers[name], EXACT, self.dtype, None) for name in names]
        self._packed, weights = self.host_rows([each.nbytes for each in packings]), self._weights_in(names)
        for index, (name, packing, row) in enumerate(zip(names, packings, self._packed, strict=True)):
            layer = self.module.get_submodule(name)
            packing.fill(row, weights, index)
            self._leave_out(*map(layer.get_parameter, packing.shapes))
            layer.forward = functools.partial(self._run_layer, layer, packing, layer.forward)

    def _run_layer(
        self, layer: Any, packing: Packing, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        with self._prefetch.take() as memory:
            for name, weight in packing.views(memory).items():
                owner, _, own_name = name.rpartition(".")
                layer.get_submodule(owner)._parameters[own_name] = weight
            return forward(*args, **kwargs)

    def _offload_tables(self) -> set[nn.Module]:
        """Returns the modules that will run on the host."""
        embeddings = set()
        for name in sorted(self.survey.tables):
            table: Any = self.module.get_submodule(name)
            if table.weight not in self._placed:  # the head may be the embedding too
                (row,) = self.host_rows([table.weight.nbytes])
                self._placed[table.weight] = row.view(table.weight.dtype).view(table.weight.shape)
                self._weights_in([name]).fill(self._placed[table.weight], Key("weight", 0))
            if isinstance(table, nn.Embedding):
                table.forward = functools.partial(self._look_up, table.forward)
                embeddings.add(table)
            else:
                table.forward = functools.partial(self._apply_head, table)
        return embeddings

    def _look_up(self, forward: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
        rows = forward(input.cpu())
        self.traffic.h2d_bytes += rows.nbytes
        return rows.to(self.device, non_blocking=True)

    def _apply_head(self, head: nn.Linear, hidden: Tensor) -> Tensor:
        logits = head_in_pieces(hidden[0, -1:], head.weight, self._ring)[None]  # an engine needs only the last token's
        return logits if head.bias is None else logits.add_(head.bias)

    def logits(self, ids: Tensor, cache: OffloadedCache) -> Tensor:
        """One step, within `cache.step`: ids [n] -> the logits [vocabulary] after the last."""
        if self._packed:
            self._prefetch = Prefetch(self._ring, self._packed)
        inputs = step_inputs(self.module, ids.to(self.device, non_blocking=True)[None], cache, cache.length)
        return self.module(**inputs).logits[0, -1].clone()

    def runner(self, settings: Settings, max_tokens: int, progress: Callable[[float], None]) -> AdaptedRunner:
        return AdaptedRunner(self, OffloadedCache(self.module, self.survey, self, settings, max_tokens), progress)


class AdaptedRunner:
    graphs, lacks_kernels = 0, False

    def __init__(self, model: AdaptedModel, cache: OffloadedCache, progress: Callable[[float], None]) -> None:
        self._model, self._cache, self._progress = model, cache, progress
        self.caches: Sequence[KVCache] = cache.caches

    @property
    def length(self) -> int:
        return self._cache.length

    def prefill(self, ids: Tensor) -> Tensor:
        self._cache.reset()
        return self.extend(ids)

    def extend(self, ids: Tensor) -> Tensor:
        *chunks, last = self._cache.chunks(len(ids))
        for chunk in chunks:
            self._step(ids, chunk)
            self._progress(chunk.stop / len(ids))
        return self._step(ids, last)

    def _step(self, ids: Tensor, chunk: slice) -> Tensor:
        with self._cache.step(chunk, len(ids)):
            return self._model.logits(ids[chunk], self._cache)


class _Loaded:
    """The weights that transformers has loaded. A key's layer is an index into some of its modules."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._modules = modules

    def fill(self, target: Matrix, key: Key) -> None:
        assert isinstance(target, Tensor) and key.layer is not None
        weight = self._modules[key.layer].get_parameter(key.name)
        target.copy_(weight if key.expert is None else weight[key.expert])


def _make_buffers(model: Any) -> None:
    """On the CPU, for a model that was built without weights: such as the frequencies of RoPE."""
    for module in model.modules():
        module._buffers.update(
            {n: torch.zeros_like(b, device="cpu") for n, b in module._buffers.items() if b is not None}
        )
        module._is_hf_initialized = not module._buffers
    with torch.device("cpu"):
        model.initialize_weights()
