"""A layer at a time over all chunks, in place. The card holds one hidden state and the ring."""

from __future__ import annotations

from torch import Tensor

from .attention import attend
from .job import Job


def prefill(job: Job, ids: Tensor) -> Tensor:
    """ids [tokens] -> the last token's hidden state [1, hidden]"""
    model, shapes, tokens = job.model, job.model.architecture, len(ids)
    angles = model.angles(model.positions(0, tokens))
    hidden = model.embed(ids, job.cache.begin_prompt(tokens))
    for index, layer in enumerate(model.layers()):
        with job.cache.whole_layer(index, tokens) as kv:
            for start in range(0, tokens, job.settings.chunk):
                stop = min(start + job.settings.chunk, tokens)
                x = hidden[start:stop]
                rows = angles[index].rows(start, stop)
                q, kv[start:stop] = layer.split(job.halves.before_attention(layer, x, rows))
                if index < shapes.layers - 1:
                    job.halves.after_attention(layer, x, attend(q, kv[:stop], shapes.windows[index]))
                elif stop == tokens:  # of the last layer's output, only the last token's is ever used
                    job.halves.after_attention(layer, x[-1:], attend(q[-1:], kv, shapes.windows[index]))
                del q
                job.progress((index + stop / tokens) / shapes.layers)
    last = hidden[-1:].clone()
    job.cache.finish_prompt(tokens)
    return last
