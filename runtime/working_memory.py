"""An upper estimate of the memory that a job works in, beside its weights and its KV cache."""

from __future__ import annotations

import math

from .architecture import Architecture
from .kv_layout import KVLayout
from .outline import SCORES, UNPACKED_KEYS, Outline
from .rounding.formats import MATRICES, MOST_SPLITS, WeightFormat
from .settings import Settings

_SMALL_BYTES, _SMALL_SEGMENT, _LARGE_SEGMENT = 1 << 20, 2 << 20, 20 << 20  # of PyTorch's caching allocator
_ROUNDING_BYTES = 64 << 20  # what a caching allocator keeps of the temporaries that round weights
_CONCAT_HIDDEN_STATES = 20
_CACHED = 2  # what a caching allocator may hold for temporaries of many sizes, over the most that are live at once


def of_architecture(shapes: Architecture, kv: KVLayout, kept_as: WeightFormat) -> int:
    total = _activation_bytes(shapes, kv) + _widened_kv_bytes(kv)
    if kept_as.rounding:  # an exact copy of each, for a chunk to work with
        matrices = shapes.layer_shapes() | shapes.mlp_shapes()
        total += sum(math.prod(matrices[name]) for name in MATRICES) * kv.element_bytes + _ROUNDING_BYTES
    return total


def of_graphs(shapes: Architecture, kv: KVLayout) -> int:
    """The pool of one token's temporaries. Each stretch between two graphs keeps its own."""
    queries = shapes.heads * shapes.head_size
    stretches = shapes.layers * (queries + math.prod(shapes.kv_shape) + 3 * shapes.hidden) * kv.element_bytes
    attends = any(count == resident for count, resident in zip(kv.places, kv.resident_places, strict=True))
    parts_of_attention, logits = MOST_SPLITS * queries * 4 if attends else 0, shapes.vocabulary * kv.element_bytes
    largest = parts_of_attention, logits
    small = stretches + sum(size for size in largest if size <= _SMALL_BYTES)
    large = sum(max(size, _LARGE_SEGMENT) for size in largest if size > _SMALL_BYTES)
    return (math.ceil(small / _SMALL_SEGMENT) + 1) * _SMALL_SEGMENT + large  # PyTorch takes one more at a capture


def _widened_kv_bytes(kv: KVLayout) -> int:
    return 0 if kv.is_exact else kv.widened_tokens * kv.exact_token_bytes


def _activation_bytes(shapes: Architecture, kv: KVLayout) -> int:
    settings, max_tokens, ropes = kv.settings, kv.max_tokens, 2 if shapes.is_gemma else 1
    if settings.schedule == "layerwise":
        # A chunk's attention is in parts only under a window. Tokens that are appended always need that.
        first = _chunk_bytes(shapes, kv, settings.chunk, merges=any(shapes.windows))
        chunk = max(first, _chunk_bytes(shapes, kv, settings.step_tokens))
        angles = max_tokens * 2 * shapes.head_size * kv.element_bytes * ropes
        return chunk + angles + (0 if settings.borrow_kv else kv.hidden_bytes)
    chunk = _chunk_bytes(shapes, kv, settings.chunk)
    if settings.schedule == "concat":
        widest = max(shapes.hidden, shapes.heads * shapes.head_size)
        states = _CONCAT_HIDDEN_STATES * max_tokens * widest * kv.element_bytes
        return chunk + states + max(shapes.trained_tokens, max_tokens) * shapes.head_size * 4 * ropes
    return chunk


def _chunk_bytes(shapes: Architecture, layout: KVLayout, tokens: int, *, merges: bool = True) -> int:
    """A chunk's temporaries are never all live at once, but a caching allocator may keep a block for each."""
    queries, kv = shapes.heads * shapes.head_size, math.prod(shapes.kv_shape)
    numbers, floats = 2 * shapes.mlp + 3 * shapes.hidden + 3 * (queries + kv), 2 * queries if merges else 0
    if shapes.is_gemma:  # its activation is not in place
        numbers += shapes.mlp
    if shapes.mixture:  # all tokens may pick one expert
        numbers, floats = numbers + 2 * shapes.hidden, floats + 2 * shapes.experts
    if not layout.is_exact:  # turned, and on its way to codes
        numbers, floats = numbers + queries + kv, floats + kv
    if (rounding := shapes.checkpoint_format.rounding) and rounding.is_reordered:
        numbers += shapes.mlp
    return min(tokens, layout.max_tokens) * (numbers * layout.element_bytes + floats * 4)


def of_outline(
    outline: Outline, layouts: list[KVLayout], settings: Settings, max_tokens: int, element_bytes: int
) -> int:
    """With what transformers keeps for itself from step to step."""
    tokens = min(settings.chunk, max_tokens)
    # Queries as they come and as a kernel takes them, one part's output, and two in fp32 to merge.
    token_bytes = _CACHED * outline.token_bytes + outline.query_numbers * (3 * element_bytes + 2 * 4)
    pieces = 3 * min(max(UNPACKED_KEYS, tokens), max_tokens) * outline.attended_bytes
    for kv in layouts:
        token_bytes += kv.exact_token_bytes * (1 if kv.is_exact else 4)
        pieces += _widened_kv_bytes(kv) * (1 if kv.shape.is_plain else 2)
    scores = 3 * 4 * SCORES if outline.is_soft_capped else 0
    # transformers joins each step's KV to the past with `cat`, so one layer's is there twice.
    kept = [size * min((window or max_tokens) + tokens, max_tokens) for size, window in outline.kept_kv]
    return tokens * token_bytes + pieces + scores + outline.state_bytes + sum(kept) + _CACHED * max(kept, default=0)
