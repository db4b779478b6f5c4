"""Shapes only, for other people's code: the values that steer control flow are computed on the host.

Left alone, the virtual GPU computes nothing, so `generate()` never stops and an all-ones mask looks arbitrary.
Here integer and boolean operators, and small floating-point ones, run on the CPU as well. Each storage is then

    exact     computed from exact values
    guessed   holds a placeholder, or was computed from one
    unknown   nobody wrote it: weights, activations and anything large

and every line that reads back something inexact is noted.
"""

from __future__ import annotations

import sys
from collections import Counter
from typing import Any, Self

import torch
from torch import Tensor

from .operators import OperatorMode, map_tensors, tensors_in, written_by
from .real_numbers import compute_on_host, expand_masks, fill, has_dynamic_shape, on_host, run_dynamic_shape

aten = torch.ops.aten

UNKNOWN, GUESSED, EXACT = range(3)
_MOST_INTEGERS, _MOST_FLOATS = 1 << 22, 1 << 16  # elements of a tensor that is computed
_MARK = "_alloclab_value"
_COPIES = ("aten::copy_", "aten::_to_copy")
_PICKS_AN_INDEX = (aten.argmax.default, aten.multinomial.default)
_OVERWRITES = ("copy_", "fill_", "zero_", "random_", "uniform_", "normal_", "bernoulli_", "exponential_")


def _state(tensor: Tensor) -> int:
    if tensor.layout != torch.strided:
        return UNKNOWN
    return getattr(tensor.untyped_storage(), _MARK, UNKNOWN if tensor.is_cuda and tensor.numel() else EXACT)


def _mark(tensor: Tensor, state: int) -> None:
    if tensor.layout == torch.strided:
        setattr(tensor.untyped_storage(), _MARK, state)


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _is_small(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.numel() <= (_MOST_FLOATS if _is_float(tensor) else _MOST_INTEGERS)


def _placeholder(tensor: Tensor) -> int:
    return int(_is_float(tensor))  # 0 is a valid index; 1.0 survives a logarithm and a division


def _valued(tensor: Tensor) -> Tensor:
    if _state(tensor) != UNKNOWN:
        return tensor
    return torch.full((), _placeholder(tensor), dtype=tensor.dtype, device="cpu").expand(tensor.shape)


def _caller() -> str:
    frame, inside = sys._getframe(), (torch.__path__[0], __file__.rpartition("/")[0])
    while frame.f_back and frame.f_code.co_filename.startswith(inside):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


class HostValues(OperatorMode):
    def __init__(self) -> None:
        super().__init__()
        self.read_backs: Counter[str] = Counter()  # source line -> times it read a placeholder
        self.guessed_shapes: Counter[str] = Counter()  # source line -> times a placeholder decided a tensor's size
        self.operators: set[str] = set()  # that ran on the card

    def __enter__(self) -> Self:
        torch._C._set_only_lift_cpu_tensors(True)  # or torch.tensor(..., device="cuda") would copy unseen
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        torch._C._set_only_lift_cpu_tensors(False)
        super().__exit__(*exception)

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs = tensors_in((args, kwargs))
        if not (any(tensor.is_cuda for tensor in inputs) or getattr(kwargs.get("device"), "type", "") == "cuda"):
            return operator(*args, **kwargs)
        self.operators.add(operator._schema.name)
        if torch.Tag.data_dependent_output in operator.tags:  # .item() and torch.equal
            operator(*args, **kwargs)
            if min(map(_state, inputs)) != EXACT:
                self.read_backs[_caller()] += 1
            return compute_on_host(operator, map_tensors(_valued, args), kwargs)
        if has_dynamic_shape(operator):
            return self._run_dynamic_shape(operator, args, kwargs)
        args = expand_masks(operator, args, lambda mask: self._run_dynamic_shape(aten.nonzero.default, (mask,), {}))
        outputs = operator(*args, **kwargs)
        changed = written_by(operator, args, kwargs)
        self._compute(operator, args, kwargs, changed or tensors_in(outputs), bool(changed))
        return outputs

    def _run_dynamic_shape(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        deciding = [args[1]] if operator is aten.masked_select.default else tensors_in(args)
        if min(map(_state, deciding)) != EXACT:
            self.guessed_shapes[_caller()] += 1
        outputs = run_dynamic_shape(operator, map_tensors(_valued, args), kwargs)
        for output in tensors_in(outputs):
            _mark(output, max(min(map(_state, tensors_in(args))), GUESSED))
        return outputs

    def _compute(self, operator: Any, args: Any, kwargs: dict[str, Any], targets: list[Tensor], in_place: bool) -> None:
        name = operator._schema.name
        sources = tensors_in((args, {key: value for key, value in kwargs.items() if key != "out"}))
        if name.endswith(_OVERWRITES) or name.endswith("_like") or name.startswith("aten::new_"):
            sources = sources[1:]  # only its shape is used
        state = min(map(_state, sources), default=EXACT)
        copy = name in _COPIES
        leaves_card = copy and not targets[0].is_cuda
        if leaves_card and state != EXACT and not (kwargs.get("non_blocking") or (len(args) > 2 and args[2])):
            self.read_backs[_caller()] += 1
        worth_it = state == EXACT or (state == GUESSED and (copy or not all(map(_is_float, targets))))
        if worth_it and all(map(_is_small, targets + sources)) and self._try(operator, args, kwargs, targets, in_place):
            for target in targets:
                partly = in_place and target.nbytes < target.untyped_storage().nbytes()
                _mark(target, GUESSED if partly and _state(target) == GUESSED else state)
            return
        for target in targets:
            if in_place and target.is_cuda and _state(target) != UNKNOWN:
                _mark(target, GUESSED)  # keeping the old value makes a flag such as "found an inf" stay false
            elif _is_small(target) and (leaves_card or not _is_float(target)):
                picks = operator in _PICKS_AN_INDEX and (
                    len(args) < 2 or operator != aten.argmax.default or args[1] == -1
                )
                # As a token, 0 is often the one that ends generation.
                on_host(target).fill_(args[0].shape[-1] // 3 if picks and args[0].dim() else _placeholder(target))
                _mark(target, GUESSED)
            elif not target.is_cuda:
                _mark(target, UNKNOWN)

    @staticmethod
    def _try(operator: Any, args: Any, kwargs: dict[str, Any], targets: list[Tensor], in_place: bool) -> bool:
        try:
            values = compute_on_host(operator, args, kwargs)
            if not in_place:
                fill(targets, values)
        except (RuntimeError, IndexError):  # no CPU kernel, or a placeholder that is out of range
            return False
        return True
