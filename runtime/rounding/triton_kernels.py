"""The Triton kernels, as one module. `rounded.Kernels` says what they compute."""

from .triton_kv import attend, store
from .triton_layer import expert_product, gated, product, rotate, widen

__all__ = ["attend", "expert_product", "gated", "product", "rotate", "store", "widen"]
