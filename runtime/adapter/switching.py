"""Changes to a model of transformers that last for one call."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

_ROPES_BY_LENGTH = ("dynamic", "longrope")


@contextmanager
def attention_named(model: Any, name: str) -> Iterator[None]:
    """Inside, the text model attends by the function that is registered under this name."""
    configs = model.config, model.config.get_text_config(decoder=True)
    before = [config._attn_implementation for config in configs]
    for config in configs:
        config._attn_implementation_internal = name  # the property would set those of a vision tower too
    try:
        yield
    finally:
        for config, own in zip(configs, before, strict=True):
            config._attn_implementation_internal = own


def ropes_by_length(model: nn.Module) -> list[nn.Module]:
    """The rotary embeddings that choose their frequencies by the last position that they are given."""
    return [
        module
        for module in model.modules()
        if any(kind in str(getattr(module, "rope_type", "")) for kind in _ROPES_BY_LENGTH)
    ]


@contextmanager
def seeing_ahead(ropes: list[nn.Module], tokens: int) -> Iterator[None]:
    """Inside, they choose as if they were also given this many later tokens, as they are without chunks."""

    def with_last(positions: Tensor) -> Tensor:
        return torch.cat((positions, positions[..., -1:] + tokens), -1)

    def add_last(_rope: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if "position_ids" in kwargs:
            return args, kwargs | {"position_ids": with_last(kwargs["position_ids"])}
        return (args[0], with_last(args[1]), *args[2:]), kwargs

    def drop_last(_rope: nn.Module, _args: object, angles: Any) -> Any:
        return tree_map_only(Tensor, lambda each: each[..., :-1, :], angles)

    with ExitStack() as hooks:
        for rope in ropes if tokens else ():
            hooks.enter_context(rope.register_forward_pre_hook(add_last, with_kwargs=True))
            hooks.enter_context(rope.register_forward_hook(drop_last))
        yield
