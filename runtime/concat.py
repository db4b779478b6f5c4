"""Chunk, collect, `torch.cat`: the baseline that runs out of memory at 64k tokens on a 24 GB card.

Its waste is deliberate. Chunking bounds each operator's temporaries, but every list of chunks outlives its `cat`,
and every name keeps its tensor until the next layer binds it again. Comments count hidden states, for Llama 3.1 8B.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .attention import attend
from .job import Job
from .layer import Layer
from .rope import Angles, rotate
from .settings import Settings


def prefill(job: Job, ids: Tensor) -> Tensor:
    model, settings, shapes, tokens = job.model, job.settings, job.model.architecture, len(ids)
    most = max(shapes.trained_tokens, tokens)  # positions in the tables, which are fp32
    tables = {rope: torch.stack(rope.cos_sin(model.positions(0, most)), 1) for rope in dict.fromkeys(model.ropes)}
    embedded = hidden = model.embed(ids)  # 1, held to the end
    residual = None
    for index, layer in enumerate(model.layers()):
        pairs = _add_norm(layer, hidden, residual, layer.attention_norm, settings.chunk)
        normed = torch.cat([pair[0] for pair in pairs])  # 1
        residual = torch.cat([pair[1] for pair in pairs])  # 1
        qkv_chunks = [layer.project(chunk) for chunk in normed.split(settings.chunk)]  # 1.5
        qkv = torch.cat(qkv_chunks)  # 1.5
        q, kv = layer.split(qkv)
        k, v = kv.unbind(1)
        q = _rotate(q, tables[model.ropes[index]], settings)  # 1
        k = _rotate(k, tables[model.ropes[index]], settings)  # 0.25
        with job.cache.whole_layer(index, tokens) as stored:
            stored[:, 0], stored[:, 1] = k, v
            attended = attend(q, stored, shapes.windows[index])  # 1
        hidden = layer.output(attended)  # 1
        inputs = hidden, residual  # keeps both past the lines that rebind them
        del pairs
        pairs = _add_norm(layer, *inputs, layer.mlp_norm, settings.chunk)  # 2
        hidden = torch.cat([pair[0] for pair in pairs])  # 1
        residual = torch.cat([pair[1] for pair in pairs])  # 1
        hidden = _mlp(layer, hidden, settings)
        job.progress((index + 1) / shapes.layers)
    job.cache.finish_prompt(tokens)
    del embedded
    return hidden[-1:] if residual is None else hidden[-1:] + residual[-1:]


def _add_norm(
    layer: Layer, hidden: Tensor, residual: Tensor | None, weight: Tensor, chunk: int
) -> list[tuple[Tensor, Tensor]]:
    """For each chunk, the normed sum and the sum."""
    pairs = []
    for start in range(0, len(hidden), chunk):
        total = hidden[start : start + chunk]
        if residual is not None:
            total = total + residual[start : start + chunk]
        pairs.append((layer.norm(total, weight), total))
    return pairs


def _rotate(x: Tensor, table: Tensor, settings: Settings) -> Tensor:
    if not settings.chunk_rope:  # fp32 temporaries of six times x
        return rotate(x, Angles.of(*table[: len(x)].unbind(1))).to(x.dtype)
    rotated = torch.empty_like(x, memory_format=torch.contiguous_format)
    for start in range(0, len(x), settings.chunk):
        rows = slice(start, min(start + settings.chunk, len(x)))
        rotated[rows] = rotate(x[rows], Angles.of(*table[rows].unbind(1)))
    return rotated


def _mlp(layer: Layer, normed: Tensor, settings: Settings) -> Tensor:
    if not settings.preallocate_output:
        outputs = [layer.mlp(chunk) for chunk in normed.split(settings.chunk)]  # 1
        return torch.cat(outputs)  # the request that fails
    output = torch.empty_like(normed)
    for chunk, rows in zip(normed.split(settings.chunk), output.split(settings.chunk), strict=True):
        rows.copy_(layer.mlp(chunk))
    return output
