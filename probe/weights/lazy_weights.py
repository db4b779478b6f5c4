"""Shapes only: a model that is built on the host costs no RAM and no time to initialize, unless the host uses it.

What fills, scales, converts or copies a large parameter is added to its recipe. The card never needs the values. Any
other operator on the host gets them first. Tensors that do not come of a parameter are left alone.
"""

from __future__ import annotations

import dis
import functools
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._python_dispatch import _disable_current_modes

from ...devices.patching import Original, wrap
from ..values import value_store as values
from ..values.host_values import HostValues
from ..values.operators import map_tensors, tensors_in, written_by
from ..values.source_lines import caller
from ..values.value_rules import traits_of
from .weight_recipes import (
    Fill,
    Recipe,
    Snapshot,
    has_large_storage,
    is_large,
    is_plain_host,
    put_off,
    recipe_of,
    repeatable,
    settle,
)

_IS_PARAMETER = "_alloclab_is_parameter"  # on a storage, since `weight.data` is a plain tensor
_FACTORIES = ("randn", "rand", "normal", "zeros", "ones", "full")
_OVERWRITES = ("normal_", "uniform_", "zero_", "fill_", "copy_")
_COPY = torch.ops.aten.copy_.default
_REARRANGES = ("cat", "stack", "_pin_memory")
# Past these a tensor is being computed with, step after step, and gets its values.
_MOST_WORK, _MOST_DEPTH = 4096, 16


class LazyWeights:
    """Stands in front of `HostValues`, for the rest of the process. A mode of its own would slow every operator."""

    def __init__(self, host_values: HostValues, on_invented_read: Callable[[], None]) -> None:
        self._run_now, self._on_invented_read = host_values.run, on_invented_read
        self._allocated = host_values.allocated
        host_values.run = self._run
        register_module_parameter_registration_hook(_mark_parameter)
        wrap("torch.nn.init:_no_grad_trunc_normal_")(_truncated_normal)
        wrap("torch:Tensor.numpy", "torch:Tensor.tolist")(self._settle_and_read)

    def _settle_and_read(self, read: Original, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        """These read a weight's memory without an operator."""
        if torch._C._has_storage(tensor) and recipe_of(tensor):
            with _disable_current_modes():
                self._settle(tensor)
        return read(tensor, *args, **kwargs)

    def _settle(self, tensor: Tensor) -> None:
        if recipe := recipe_of(tensor):
            if recipe.invented:
                self._on_invented_read()
            settle(tensor)

    def _run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if args and isinstance(args[0], Tensor) and args[0].is_cuda:
            if operator is _COPY and not any((*args[2:], *kwargs.values())):
                args = (args[0], _already_converted(args[1], args[0].dtype))
            return self._run_now(operator, args, kwargs)
        inputs, device = tensors_in((args, kwargs)), getattr(kwargs.get("device"), "type", "cpu")
        if device != "cpu" or not all(map(is_plain_host, inputs)):
            if operator is torch.ops.aten._to_copy.default and device == "cuda" and not kwargs.get("non_blocking"):
                args = (_already_converted(args[0], kwargs.get("dtype")),)
            return self._run_now(operator, args, kwargs)
        if (result := _put_off_operator(operator, args, kwargs, inputs)) is not None:
            return self._allocated(result)
        takes_only_a_shape = traits_of(operator).ignores_first_values and not written_by(operator, args, kwargs)
        for tensor in inputs[1:] if takes_only_a_shape else inputs:
            self._settle(tensor)
        return self._run_now(operator, args, kwargs)


def _mark_parameter(_module: torch.nn.Module, _name: str, parameter: Tensor) -> None:
    if not torch.nn.parameter.is_lazy(parameter) and is_plain_host(parameter):
        setattr(parameter.untyped_storage(), _IS_PARAMETER, True)


def _is_whole_large_parameter(tensor: Tensor) -> bool:
    if not (is_plain_host(tensor) and tensor.is_floating_point() and is_large(tensor)):
        return False
    storage = tensor.untyped_storage()
    is_parameter = isinstance(tensor, torch.nn.Parameter) or hasattr(storage, _IS_PARAMETER)
    is_torchs_own = storage.resizable() and not storage.is_shared()  # NumPy or another process would not wait
    return is_parameter and is_torchs_own and tensor.nbytes == storage.nbytes()


def _truncated_normal(draw: Any, tensor: Tensor, *bounds: float, generator: torch.Generator | None = None) -> Tensor:
    """It reads the numbers that it draws, so it is put off as a whole."""
    if not _is_whole_large_parameter(tensor):
        return draw(tensor, *bounds, generator=generator)
    return put_off(tensor, repeatable(lambda target: draw(target, *bounds), generator))


def _already_converted(source: Any, dtype: torch.dtype | None) -> Any:
    """A blocking copy to the card converts on the host first, which is wasted on values that the card drops."""
    if not (isinstance(source, Tensor) and is_plain_host(source) and is_large(source)):
        return source
    if dtype in (None, source.dtype) or not (dtype and dtype.is_floating_point and source.is_floating_point()):
        return source
    converted = torch.empty_like(source, dtype=dtype)
    values.forget(converted)
    return converted


def _put_off_operator(operator: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Tensor | None:
    """The operator's result, without its values. None if it has to run now."""
    traits = traits_of(operator)
    if not inputs:
        return _put_off_factory(operator, args, kwargs) if traits.name in _FACTORIES else None
    written = written_by(operator, args, kwargs)
    if written and (len(written) > 1 or written[0] is not args[0] or not traits.name.endswith("_")):
        return None
    sources = inputs[1:] if written else inputs
    uses = [recipe for recipe in map(recipe_of, sources) if recipe]
    if written:
        begins = traits.name in _OVERWRITES and _is_whole_large_parameter(args[0])
        wanted = begins or recipe_of(args[0])
    else:
        wanted = uses and (traits.elementwise or traits.name in _REARRANGES) and len(operator._schema.returns) == 1
    if not wanted or any(is_large(each) and not recipe_of(each) for each in sources) or _is_too_long(inputs):
        return None
    if written:
        return put_off(args[0], _fill_by(operator, args[1:], kwargs, in_place=True), uses=uses)
    result = _empty_result(operator, args, kwargs)
    if not values.is_float(result) or (not is_large(result) and any(map(has_large_storage, sources))):
        return None  # a mask or a few numbers, which the job means to look at
    return put_off(result, _fill_by(operator, args, kwargs, in_place=False), uses=uses)


def _is_too_long(inputs: list[Tensor]) -> bool:
    recipes = [recipe_of(tensor) or Recipe() for tensor in inputs]
    return sum(each.work for each in recipes) > _MOST_WORK or any(each.depth > _MOST_DEPTH for each in recipes)


def _put_off_factory(operator: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    site = caller()
    if "Parameter" not in site.code.co_names or not _is_inside_parameter_call(site.code, site.offset):
        return None
    result = _empty_result(operator, args, kwargs)
    if not (result.is_floating_point() and is_large(result)):
        return None
    return put_off(result, _fill_by(operator, args, {**kwargs, "dtype": result.dtype}, in_place=False))


@functools.cache
def _is_inside_parameter_call(code: CodeType, offset: int) -> bool:
    """Whether the statement has named `Parameter` by this instruction, as in `nn.Parameter(torch.randn(n) / 2)`."""
    named = False
    for instruction in dis.get_instructions(code):
        if instruction.offset >= offset:
            break
        if instruction.opname.startswith(("STORE_", "POP_TOP", "RETURN_")):
            named = False
        elif instruction.opname.startswith("LOAD_") and instruction.argval == "Parameter":
            named = True
    return named


def _empty_result(operator: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    pins = operator is torch.ops.aten._pin_memory.default
    if pins:
        like = args[0]
    else:
        on_meta = {key: value for key, value in kwargs.items() if key != "pin_memory"}
        if any(argument.name == "device" for argument in operator._schema.arguments):
            on_meta["device"] = torch.device("meta")
        like = operator(*map_tensors(_on_meta, args), **map_tensors(_on_meta, on_meta))
    pinned = pins or bool(kwargs.get("pin_memory"))
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu", pin_memory=pinned)


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _fill_by(operator: Any, args: Any, kwargs: dict[str, Any], *, in_place: bool) -> Fill:
    """Runs the operator later, on its arguments as they are now. In place, `args` lacks the first."""
    generator = kwargs.get("generator")
    held_args = map_tensors(_hold, args)
    held_kwargs = map_tensors(_hold, {**kwargs, "generator": None} if generator else kwargs)

    def fill(target: Tensor) -> None:
        args, kwargs = _computed(held_args), {key: _computed(value) for key, value in held_kwargs.items()}
        if in_place:
            operator(target, *args, **kwargs)
        else:
            target.copy_(operator(*args, **kwargs))

    return repeatable(fill, generator) if torch.Tag.nondeterministic_seeded in operator.tags else fill


def _hold(tensor: Tensor) -> Any:
    return Snapshot(tensor, recipe) if (recipe := recipe_of(tensor)) else tensor.detach().clone()


def _computed(held: Any) -> Any:
    if isinstance(held, list):
        return [_computed(item) for item in held]
    return held.compute() if isinstance(held, Snapshot) else held
