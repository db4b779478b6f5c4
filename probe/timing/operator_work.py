"""The least work of the operators whose kernel launches do not show it.

A launch shows only its threads. That roughly measures an elementwise kernel, but not one whose threads loop.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor


class Work(NamedTuple):
    bytes: int
    flops: int = 0
    half: bool = False  # whether the FLOPs run at half precision's rate
    attention: Literal["torch", "cudnn"] | None = None  # whose attention kernel does them


def _stored_bytes(*values: Any) -> int:
    """Of the tensors among the values. What a stride of 0 repeats is stored, and so read, only once."""
    total = 0
    for value in values:
        if not isinstance(value, Tensor):
            total += _stored_bytes(*value) if isinstance(value, list | tuple) else 0
        elif 0 in value.stride():
            sizes = [size for size, stride in zip(value.shape, value.stride(), strict=True) if stride]
            total += math.prod(sizes) * value.itemsize
        else:
            total += value.nbytes
    return total


def _one_pass(result: Any, *args: Any) -> Work:
    return Work(_stored_bytes(result, args))


def _attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, moved_bytes: int) -> Work:
    """q, k and v are [batch, heads, tokens, size]."""
    batch, heads, queries, size = q.shape
    keys = k.shape[2]
    overlap = min(queries, keys)
    masked_pairs = overlap * (overlap - 1) // 2 if causal else 0
    flops = 2 * batch * heads * (size + v.shape[3]) * (queries * keys - masked_pairs)
    return Work(moved_bytes, flops, q.itemsize == 2, "torch")


def _flash(result: Any, q: Tensor, k: Tensor, v: Tensor, _dropout: float = 0, causal: bool = False, *_: Any) -> Work:
    return _attention(q, k, v, causal, _stored_bytes(q, k, v, result[0]))


def _efficient(result: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, *rest: Any) -> Work:
    mask_type = rest[5]
    moved_bytes = _stored_bytes(q, k, v, bias, result[0])
    return _attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask_type != 0, moved_bytes)


def _cudnn(result: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, *rest: Any) -> Work:
    causal = len(rest) > 2 and rest[2]
    return _attention(q, k, v, causal, _stored_bytes(q, k, v, bias, result[0]))._replace(attention="cudnn")


def _attention_backward(causal_at: int, kernel: Literal["torch", "cudnn"]) -> Callable[..., Work]:
    """For an operator whose arguments begin with the gradient, q, k and v."""

    def work_of(result: Any, *args: Any) -> Work:
        q, k, v = args[1:4]
        forward = _attention(q, k, v, len(args) > causal_at and args[causal_at], _stored_bytes(result, args))
        return forward._replace(flops=forward.flops * 5 // 2, attention=kernel)  # five products, to the forward's two

    return work_of


def _convolution(result: Tensor, x: Tensor, weight: Tensor, *_: Any) -> Work:
    moved_bytes, flops = _stored_bytes(result, x, weight), 2 * result.numel() * math.prod(weight.shape[1:])
    if x.dtype == torch.float32 and torch.cuda.get_device_capability() >= (8, 0):  # TF32 is cuDNN's default
        return Work(moved_bytes, 2 * flops, True)
    return Work(moved_bytes, flops, x.itemsize == 2)


def _convolution_backward(result: Any, gradient: Tensor, x: Tensor, weight: Tensor, *_: Any) -> Work:
    forward, products = _convolution(gradient, x, weight), sum(each is not None for each in result[:2])
    return forward._replace(bytes=forward.bytes * products, flops=forward.flops * products)


def _in_place(_result: None, changed: list[Tensor], *others: Any) -> Work:
    return Work(_stored_bytes(changed, changed, others))


def _fused_adam(_result: None, parameters: list[Tensor], gradients: list[Tensor], *state: Any) -> Work:
    return Work(2 * _stored_bytes(parameters, state) + _stored_bytes(gradients))


def _grouped_product(result: Tensor, x: Tensor, weights: Tensor, *_: Any) -> Work:
    """x [rows, k] by weights [experts, k, n]. Rows are taken to spread over as many experts as they can."""
    experts = math.prod(weights.shape[:-2])
    used_bytes = weights.nbytes // experts * min(experts, math.prod(x.shape[:-1]))
    return Work(_stored_bytes(result, x) + used_bytes, 2 * x.numel() * weights.shape[-1], x.itemsize == 2)


_REDUCTIONS = ("sum.dim_IntList", "mean.dim", "amax", "max.dim", "argmax", "cumsum", "topk", "linalg_vector_norm")
NORMS = ("_fused_rms_norm", "native_layer_norm", "_softmax", "_log_softmax")

# `add` and `mul` cannot be listed: a kernel in Python cannot pass on the number in `x * 2` as a tensor.
# Each function takes the operator's result, then its positional arguments.
WORK: dict[str, Callable[..., Work]] = {
    "_scaled_dot_product_flash_attention": _flash,
    "_efficient_attention_forward": _efficient,
    "_scaled_dot_product_cudnn_attention": _cudnn,
    "cudnn_convolution": _convolution,
    "_conv_depthwise2d": _convolution,
    "_grouped_mm": _grouped_product,
    **dict.fromkeys(("cat", "clone", *_REDUCTIONS, *NORMS), _one_pass),
}

_BACKWARD_PASSES = ("native_layer_norm_backward", "_fused_rms_norm_backward", "cudnn_batch_norm_backward")
_BACKWARD_PASSES += ("_softmax_backward_data", "_log_softmax_backward_data")
_UPDATES = ("add_.List", "add_.Scalar", "mul_.Scalar", "mul_.Tensor", "div_.ScalarList", "lerp_.Scalar")
_UPDATES += ("addcmul_.Scalar", "addcdiv_.ScalarList")

# What only a backward pass or an optimizer calls.
TRAINING_WORK: dict[str, Callable[..., Work]] = {
    "_scaled_dot_product_flash_attention_backward": _attention_backward(11, "torch"),
    "_scaled_dot_product_efficient_attention_backward": _attention_backward(11, "torch"),
    "_scaled_dot_product_cudnn_attention_backward": _attention_backward(14, "cudnn"),
    "convolution_backward": _convolution_backward,
    "_fused_adam_": _fused_adam,
    "_fused_adamw_": _fused_adam,
    **dict.fromkeys(("cudnn_batch_norm", "_foreach_sqrt", "_foreach_norm.Scalar", *_BACKWARD_PASSES), _one_pass),
    **{f"_foreach_{update}": _in_place for update in _UPDATES},
}
