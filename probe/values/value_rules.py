"""Gives an operator's results their values on the shapes-only virtual GPU: computed, or else placeholders."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import value_store as values
from .operators import map_tensors, tensors_in
from .placeholders import PICKS, TESTS, healthy_answer, spread_indices
from .real_numbers import compute_on_host
from .value_store import Certainty, ValueStore, certainty_of, is_float

_COPIES = ("copy_", "_to_copy", "clone")
_OVERWRITES = ("copy_", "fill_", "zero_", "random_", "uniform_", "normal_", "bernoulli_", "exponential_")
_FILLS = {"zeros": 0, "zero": 0, "ones": 1, "full": None, "fill": None}  # None: the last argument
_KEEPS_A_CONSTANT = ("any", "all", "max", "min", "amax", "amin", "mean")
_ADDS_UP = ("sum", "count_nonzero")
_FINDS_INF = "_amp_foreach_non_finite_check_and_unscale_"


@dataclass(frozen=True, slots=True)
class Traits:
    """What the rules need to know of an operator, worked out once."""

    name: str  # without namespace or overload
    returns_python_value: bool
    copies: bool
    elementwise: bool
    ignores_first_values: bool  # it overwrites its first argument, or takes only the shape
    outputs_by_keyword: tuple[str, ...]


@functools.cache
def traits_of(operator: Any) -> Traits:
    name = operator._schema.name.partition("::")[2]
    return Traits(
        name,
        returns_python_value=torch.Tag.data_dependent_output in operator.tags,
        copies=name in _COPIES,
        elementwise=name in _COPIES or name in TESTS or torch.Tag.pointwise in operator.tags,
        ignores_first_values=name in _OVERWRITES or name.endswith("_like") or name.startswith("new_"),
        outputs_by_keyword=tuple(argument.name for argument in operator._schema.arguments if argument.is_out),
    )


@dataclass(slots=True)
class Call:
    """An operator that has run on the card, and so has allocated its results."""

    operator: Any
    traits: Traits
    args: Any
    kwargs: dict[str, Any]
    sources: list[Tensor]  # whose values it reads
    targets: list[Tensor]  # whose values it sets
    in_place: bool


class ValueRules:
    def __init__(self, store: ValueStore) -> None:
        self.store = store
        self.spreads = 0  # operators whose indices were spread
        self.routes_unevenly = False

    def apply(self, call: Call) -> bool:
        """Sets the values of the targets. Returns False if evenly spread indices were lost for their size."""
        certainty = min(map(certainty_of, call.sources), default=Certainty.EXACT)
        name = call.traits.name
        if name == _FINDS_INF and certainty != Certainty.EXACT:
            self._find_no_inf(call)
        elif self._is_arithmetic_on_guesses(call, certainty):
            for target in call.targets:
                values.forget(target)
        elif name in TESTS and (answer := healthy_answer(name, call.args)):
            self._fill(call.targets[0], torch.tensor(answer[0], device="cpu"), answer[1])
        elif not _is_worth_computing(call, certainty):
            self._guess(call)
        elif not self._compute(call, max(certainty, Certainty.GUESSED)):
            self._guess(call)
            return certainty != Certainty.SPREAD or all(map(is_float, call.targets))
        return True

    @staticmethod
    def _is_arithmetic_on_guesses(call: Call, certainty: Certainty) -> bool:
        if certainty > Certainty.GUESSED or not all(map(is_float, call.targets)):
            return False
        only_counts = call.traits.copies or call.traits.name == "histc"
        return certainty == Certainty.UNKNOWN or not only_counts

    @staticmethod
    def _find_no_inf(call: Call) -> None:
        gradients, found_inf = call.args[:2]
        for gradient in gradients:
            values.forget(gradient)
        values.mark(found_inf, min(certainty_of(found_inf), Certainty.HEALTHY))

    def _compute(self, call: Call, certainty: Certainty) -> bool:
        if certainty == Certainty.SPREAD and _compares_with_labels(call):
            certainty = Certainty.GUESSED
        of_a_mask = certainty == Certainty.EXACT and _makes_or_reads_a_mask(call)
        small = all(
            self.store.is_small(tensor, certainty, of_a_mask=of_a_mask) for tensor in call.sources + call.targets
        )
        try:
            if (not small or certainty != Certainty.EXACT) and (constant := _constant_result(call)) is not None:
                return self._fill(call.targets[0], constant, certainty)
            if small and all(self.store.admits(target, certainty, of_a_mask=of_a_mask) for target in call.targets):
                self._compute_each_element(call, certainty)
                return True
        except (RuntimeError, IndexError):  # no CPU kernel, or a placeholder that is out of range
            pass
        return False

    def _compute_each_element(self, call: Call, certainty: Certainty) -> None:
        changed = {id(target): self.store.writable(target) for target in call.targets if call.in_place}

        def on_host(tensor: Tensor) -> Tensor:
            return changed[id(tensor)] if id(tensor) in changed else values.read(tensor)

        args = map_tensors(on_host, call.args)
        if call.traits.name == "histc" and not call.in_place:
            args[0] = args[0].double()  # only CUDA's kernel takes integers
        results = compute_on_host(call.operator, args, map_tensors(on_host, call.kwargs))
        if call.in_place:
            for target in call.targets:
                values.mark(target, certainty)
            return
        for target, result in zip(call.targets, tensors_in(results), strict=False):
            if target.shape == result.shape:  # a kernel's own bookkeeping differs between devices
                self.store.write(target, result, certainty)

    def _fill(self, target: Tensor, value: Tensor, certainty: Certainty) -> bool:
        if values.set_constant(target, value, certainty):
            return True
        if not self.store.admits(target, certainty):
            values.forget(target)
            return False
        self.store.writable(target).fill_(value.reshape(()))
        values.mark(target, certainty)
        return True

    def _guess(self, call: Call) -> None:
        for target in call.targets:
            if is_float(target) or not target.is_cuda or not target.numel():
                values.forget(target)
            elif _is_picked_index(call, target) and self.store.is_small(target):
                indices, certainty = spread_indices(
                    call.operator, call.args, call.kwargs, target.shape, unevenly=self.routes_unevenly
                )
                if self.store.admits(target, Certainty.SPREAD):
                    self.store.write(target, indices, certainty)
                    self.spreads += 1
            elif call.in_place:
                values.mark(target, min(certainty_of(target), Certainty.GUESSED))  # old values are valid ones
            else:
                values.set_constant(target, values.placeholder(target), Certainty.GUESSED)


def _is_worth_computing(call: Call, certainty: Certainty) -> bool:
    if certainty == Certainty.UNKNOWN:
        return call.traits.elementwise
    picks_among_guesses = certainty == Certainty.GUESSED and call.traits.name in PICKS and is_float(call.args[0])
    return not picks_among_guesses  # they are all alike, so the first would always win


def _is_picked_index(call: Call, target: Tensor) -> bool:
    name = call.traits.name
    has_indices = len(call.targets) == 2 or name in ("argmax", "argmin", "multinomial")
    return name in PICKS and has_indices and target is call.targets[-1]


def _makes_or_reads_a_mask(call: Call) -> bool:
    """Element by element, between booleans and floats."""
    is_elementwise = call.traits.elementwise or call.traits.name.startswith("masked_fill")
    return is_elementwise and any(tensor.dtype == torch.bool for tensor in call.sources + call.targets)


def _compares_with_labels(call: Call) -> bool:
    """`predicted == labels` asks which index each row got, and an even spread says nothing of that."""
    return call.traits.name in TESTS and len(call.sources) == 2 and call.sources[0].shape == call.sources[1].shape


def _constant_result(call: Call) -> Tensor | None:
    """The one value that all elements of the result have, if that follows without looking at each."""
    name, target = call.traits.name, call.targets[0]
    if len(call.targets) > 1 or not target.numel():
        return None
    if not call.sources:
        kind = name.removeprefix("new_").removesuffix("_like").removesuffix("_")
        is_like_a_mask = name.endswith("_like") and call.args[0].dtype == torch.bool
        if kind not in _FILLS or (is_float(target) and not is_like_a_mask):
            return None
        return torch.tensor(call.args[-1] if _FILLS[kind] is None else _FILLS[kind], device="cpu")
    if not (call.traits.elementwise or name in _KEEPS_A_CONSTANT or name in _ADDS_UP):
        return None
    constants = [values.uniform_value(source) for source in call.sources]
    if any(constant is None for constant in constants):
        return None

    def one_element(tensor: Tensor) -> Tensor:
        value = values.uniform_value(tensor)
        return (values.placeholder(tensor) if value is None else value).reshape([1] * tensor.dim()).clone()

    result = compute_on_host(call.operator, map_tensors(one_element, call.args), map_tensors(one_element, call.kwargs))
    return result * (call.sources[0].numel() // target.numel()) if name in _ADDS_UP else result
