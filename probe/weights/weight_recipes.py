"""Host tensors whose values are put off: each has a recipe for them, and takes no RAM until the recipe is followed.

The recipe hangs on the tensor's storage, so views share it. Memory that nobody has written costs only addresses.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..values import value_store as values

_RECIPE = "_alloclab_recipe"
_CPU = torch.device("cpu")
_following = threading.RLock()

Fill = Callable[[Tensor], object]  # sets a tensor's values in place


@dataclass(frozen=True, slots=True)
class _View:
    """Where a tensor lies in its storage, without holding that storage."""

    dtype: torch.dtype
    offset: Any
    shape: torch.Size
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> _View:
        return cls(tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())

    def into(self, storage: UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device=_CPU).set_(storage, self.offset, self.shape, self.strides)


@dataclass(frozen=True, slots=True)
class Recipe:
    steps: tuple[tuple[_View, Fill], ...] = ()
    invented: bool = False  # it stands for a checkpoint that was not loaded
    work: int = 0  # steps, with those of the recipes that they use
    depth: int = 0  # of recipes within recipes

    def follow(self, storage: UntypedStorage) -> None:
        with _following:
            for view, fill in self.steps:
                fill(view.into(storage))


class Snapshot:
    """A put-off tensor as it is now, whatever is done to it later."""

    def __init__(self, tensor: Tensor, recipe: Recipe) -> None:
        self._view, self._size_bytes, self._recipe = _View.of(tensor), tensor.untyped_storage().nbytes(), recipe

    def compute(self) -> Tensor:
        storage = UntypedStorage(self._size_bytes, device=_CPU)
        self._recipe.follow(storage)
        return self._view.into(storage)


def is_plain_host(tensor: Tensor) -> bool:
    """Not sparse, and not a wrapper such as a DTensor or the compiler's fake tensors."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__  # type: ignore[attr-defined]
    return not is_wrapper and tensor.is_cpu and tensor.layout == torch.strided


def is_large(tensor: Tensor) -> bool:
    """Whether the card would keep no floating-point values for this many elements."""
    return tensor.numel() > values.Limits.most_floats


def has_large_storage(tensor: Tensor) -> bool:
    return tensor.untyped_storage().nbytes() > values.Limits.most_floats * tensor.element_size()


def recipe_of(tensor: Tensor) -> Recipe | None:
    return getattr(tensor.untyped_storage(), _RECIPE, None) if is_plain_host(tensor) else None


def put_off(tensor: Tensor, fill: Fill, *, uses: list[Recipe] | None = None, invented: bool = False) -> Tensor:
    """Adds a step to the tensor's recipe. `uses` has the recipes of the snapshots that `fill` computes."""
    before, uses = recipe_of(tensor) or Recipe(), uses or []
    recipe = Recipe(
        (*before.steps, (_View.of(tensor), fill)),
        invented=invented or any(each.invented for each in (before, *uses)),
        work=1 + sum(each.work for each in (before, *uses)),
        depth=max([before.depth, *(each.depth + 1 for each in uses)]),
    )
    storage = tensor.untyped_storage()
    setattr(storage, _RECIPE, None)
    if not has_large_storage(tensor):  # these cost little, and are then right even when saved
        recipe.follow(storage)
    setattr(storage, _RECIPE, recipe)
    values.forget(tensor)
    return tensor


def settle(tensor: Tensor) -> None:
    """Gives the tensor's whole storage its values, after which it is an ordinary one."""
    with _following:
        if recipe := recipe_of(tensor):
            setattr(tensor.untyped_storage(), _RECIPE, None)
            recipe.follow(tensor.untyped_storage())


def repeatable(fill: Fill, generator: torch.Generator | None) -> Fill:
    """A random fill that gives the same numbers whenever it runs, and leaves the job's generator alone."""
    seed = int(torch.empty((), dtype=torch.int64, device=_CPU).random_(generator=generator))
    return functools.partial(_fill_from_seed, fill, seed)


def _fill_from_seed(fill: Fill, seed: int, tensor: Tensor) -> None:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        fill(tensor)


def invented_weight(like: Tensor) -> Tensor:
    """Stands for a tensor of a checkpoint that is not here."""
    return put_off(torch.empty(like.shape, dtype=like.dtype, device=_CPU), _fill_plausibly, invented=True)


def _fill_plausibly(tensor: Tensor) -> None:
    if tensor.dim() > 1 and tensor.is_floating_point():
        tensor.normal_(std=0.02, generator=torch.Generator().manual_seed(0))
    else:
        tensor.copy_(values.placeholder(tensor))


def saved_weight(mapped: Tensor) -> Tensor:
    """For a tensor that is mapped from a checkpoint's file, which is then read only if the host computes with it."""
    if not (is_plain_host(mapped) and mapped.is_floating_point() and is_large(mapped)):
        return mapped
    return put_off(torch.empty_like(mapped), lambda tensor: tensor.copy_(mapped))
