"""Real numbers on the virtual GPU: each CUDA operator runs and allocates, then the CPU writes its result.

The CPU reads and writes at the addresses that the allocator gave out, so overlapping tensors corrupt the output.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...devices import DeviceError
from .operators import OperatorMode, map_tensors, tensors_in

aten = torch.ops.aten
_CPU = torch.device("cpu")
_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.addmm_.default)
_INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default)
# Tagged as dynamic, but on a card their arguments' shapes and numbers alone give their sizes.
_SIZED_BY_SHAPES = (aten._ctc_loss.default, aten.linalg_lstsq.default)


def on_host(tensor: Tensor) -> Tensor:
    """The same bytes as a CPU tensor: virtual device memory is host memory."""
    if not tensor.is_cuda:
        return tensor
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), _CPU, storage.nbytes())
    return torch.empty(0, dtype=tensor.dtype, device=_CPU).set_(
        alias, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def _attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, diagonal: int | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    """[batch, heads, tokens, size] in and out. Query i sees keys up to i + diagonal."""
    if diagonal is not None and (diagonal or bias is not None):
        causal = torch.full((q.shape[2], k.shape[2]), -torch.inf, dtype=q.dtype).triu_(diagonal + 1)
        bias, diagonal = causal if bias is None else causal + bias, None
    return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, diagonal == 0, attn_mask=bias, scale=scale)


def _flash(
    q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0, causal: bool = False, *_: Any, scale: float | None = None
) -> tuple[Tensor, Tensor]:
    _refuse(dropout, "attention dropout")
    return _attention(q, k, v, None, k.shape[2] - q.shape[2] if causal else None, scale)  # aligned lower right


def _efficient(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    _want_lse: bool,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    _refuse(dropout, "attention dropout")
    return _attention(q, k, v, bias, 0 if causal else None, scale)  # aligned top left


def _cudnn(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, want_lse: bool, *rest: Any, scale: float | None = None
) -> tuple[Tensor, ...]:
    out, lse = _efficient(q, k, v, bias, want_lse, *rest[:2], scale=scale)
    return (out, lse) if want_lse else (out,)


def _efficient_forward(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, *rest: Any, scale: float | None = None, **options: Any
) -> tuple[Tensor, Tensor]:
    packed_queries, _, _, _, dropout, mask_type = rest[:6]
    _refuse(dropout or packed_queries is not None or any(options.values()), "dropout, packing or windows in attention")
    diagonal = (None, 0, k.shape[1] - q.shape[1])[mask_type]
    out, lse = _attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), bias, diagonal, scale)
    return out.transpose(1, 2), lse


def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> tuple[Tensor, Tensor]:
    exact = x.to(torch.promote_types(x.dtype, torch.float32))
    mean_square = exact.square().mean(tuple(range(-len(shape), 0)), keepdim=True)
    scale = (mean_square + (torch.finfo(exact.dtype).eps if eps is None else eps)).rsqrt()
    return exact * scale if weight is None else exact * scale * weight, scale


def _refuse(condition: object, what: str) -> None:
    if condition:
        raise NotImplementedError(f"the virtual GPU cannot compute real numbers for {what}")


# Operators that exist only for CUDA. Each returns the leading outputs; the rest are kernel bookkeeping.
_CUDA_ONLY: dict[str, Callable[..., Any]] = {
    "aten::_scaled_dot_product_flash_attention": _flash,
    "aten::_scaled_dot_product_efficient_attention": _efficient,
    "aten::_scaled_dot_product_cudnn_attention": _cudnn,
    "aten::_efficient_attention_forward": _efficient_forward,
    "aten::_fused_rms_norm": _rms_norm,
    "aten::histc": lambda x, *args, **kwargs: aten.histc(x.double(), *args, **kwargs),  # also of integers
}


def _product_in_fp32(operator: Any, args: list[Tensor], kwargs: dict[str, Any]) -> Tensor:
    """As a card accumulates it. Many CPUs only emulate half precision, five times more slowly."""
    product = operator(*(tensor.float() for tensor in args), **kwargs)
    return args[0].copy_(product) if operator._schema.is_mutable else product.to(args[0].dtype)


def compute_on_host(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if operator in _PRODUCTS and args[0].dtype in (torch.bfloat16, torch.float16) and args[-2].shape[-2] >= 16:
        return _product_in_fp32(operator, map_tensors(on_host, args), kwargs)
    kwargs = map_tensors(on_host, kwargs)
    if "device" in kwargs:
        kwargs["device"] = _CPU
    kwargs.pop("generator", None)  # a CUDA one; the host draws from its own
    function: Any = _CUDA_ONLY.get(operator.name(), operator)
    return function(*map_tensors(on_host, args), **kwargs)


def fill(outputs: Any, values: Any) -> None:
    for output, value in zip(tensors_in(outputs), tensors_in(values), strict=False):
        target = on_host(output)
        if not target.numel():
            continue
        if target.dim() == value.dim() > 0:
            target = target[..., : value.shape[-1]]  # the efficient kernel pads its log-sum-exp
        target.copy_(value.reshape(target.shape))


@functools.cache
def has_dynamic_shape(operator: Any) -> bool:
    """Whether values decide the size of the output. The CUDA kernel would read a count that nobody computed."""
    return torch.Tag.dynamic_output_shape in operator.tags and operator not in (*_INDEXING, *_SIZED_BY_SHAPES)


def refuse_dynamic_out(operator: Any) -> None:
    if operator._schema.is_mutable:
        raise DeviceError(f"alloclab's virtual GPU does not support {operator}: call it without out=")


def run_dynamic_shape(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    refuse_dynamic_out(operator)
    values = compute_on_host(operator, args, kwargs)
    outputs = map_tensors(lambda value: torch.empty(value.shape, dtype=value.dtype, device="cuda"), values)
    fill(outputs, values)
    return tuple(outputs) if isinstance(outputs, list) else outputs


def expand_masks(operator: Any, args: Any, nonzero: Callable[[Tensor], Tensor]) -> Any:
    """Turns `x[mask]` into `x[mask.nonzero()]`, as the CUDA kernel would out of sight."""
    if operator not in _INDEXING or (operator is not aten.index.Tensor and len(args[1]) == 1 and not args[2].dim()):
        return args  # one mask and one value is a masked fill
    indices: list[Tensor | None] = []
    for index in args[1]:
        if index is not None and index.is_cuda and index.dtype == torch.bool and index.dim():
            indices += nonzero(index).unbind(1)
        else:
            indices.append(index)
    return args[0], indices, *args[2:]


class RealNumbers(OperatorMode):
    """Enter it on a `VirtualGPU(..., real_numbers=True)`."""

    def run_unseen(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        _refuse(any(tensor.is_cuda for tensor in tensors_in((args, kwargs))), operator.name())
        return operator(*args, **kwargs)

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        on_card = any(tensor.is_cuda for tensor in tensors_in((args, kwargs)))
        if on_card and has_dynamic_shape(operator):
            return run_dynamic_shape(operator, args, kwargs)
        args = expand_masks(operator, args, lambda mask: run_dynamic_shape(aten.nonzero.default, (mask,), {}))
        outputs = operator(*args, **kwargs)
        if not (on_card or any(tensor.is_cuda for tensor in tensors_in(outputs))):
            return outputs
        values = compute_on_host(operator, args, kwargs)
        if operator._schema.is_mutable:
            return outputs
        fill(outputs, values)
        return outputs if tensors_in(outputs) else values
