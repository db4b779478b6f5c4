"""A chunk at a time through all layers, with past KV streamed back. Device memory does not depend on length.

`gpu_only` is this schedule with all KV resident, and decoding is this schedule with a chunk of one token.
"""

from __future__ import annotations

from torch import Tensor

from .job import Job


def step(job: Job, ids: Tensor) -> Tensor:
    """Appends ids [n] to the sequence, and returns the last one's hidden state [1, hidden]."""
    model, cache = job.model, job.cache
    angles = model.rope.angles(cache.length, cache.length + len(ids), model.dtype)
    x = model.embed(ids)
    with cache.step(len(ids)):
        for index, layer in enumerate(model.layers()):
            attended = cache.attend(index, *layer.split(job.halves.before_attention(layer, x, angles)))
            job.halves.after_attention(layer, x, attended)
            del attended
    return x[-1:].clone()


def prefill(job: Job, ids: Tensor) -> Tensor:
    *chunks, last = ids.split(job.settings.chunk)
    for chunk in chunks:
        step(job, chunk)
        job.progress(job.cache.length / len(ids))
    return step(job, last)
