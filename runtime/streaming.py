"""A chunk at a time through all layers, with past KV streamed back. Device memory does not depend on length.

`gpu_only` is this schedule with all KV resident, and every schedule appends by it, and decodes by it without graphs.
"""

from __future__ import annotations

from torch import Tensor

from .job import Job


def step(job: Job, ids: Tensor) -> Tensor:
    """Appends ids [n] to the sequence, and returns the last one's hidden state [1, hidden]."""
    model, cache = job.model, job.cache
    angles = model.angles(model.positions(cache.length, cache.length + len(ids)))
    x = model.embed(ids)
    with cache.step(len(ids)):
        for index, layer in enumerate(model.layers()):
            attended = cache.attend(index, *layer.split(job.halves.before_attention(layer, x, angles[index])))
            job.halves.after_attention(layer, x, attended)
            del attended
    return x[-1:].clone()


def prefill(job: Job, ids: Tensor) -> Tensor:
    """The same for any number of tokens."""
    *chunks, last = ids.split(job.settings.step_tokens)
    start = job.cache.length
    for chunk in chunks:
        step(job, chunk)
        job.progress((job.cache.length - start) / len(ids))
    return step(job, last)
