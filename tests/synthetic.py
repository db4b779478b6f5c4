"""Made-up request streams. A step is (name, bytes) or (name, bytes, stream); 0 bytes frees that name."""

import random

from alloclab.devices.units import MIB
from alloclab.traces.builder import Builder
from alloclab.trials.contract.requests import any_size
from alloclab.trials.contract.requests import random_requests as random_requests


def training_requests(steps=4, layers=12):
    """Weights, then steps whose activations pile up and are freed in reverse, with temporaries between."""
    rng = random.Random(1)
    shapes = [[any_size(rng) for _ in range(4)] for _ in range(3)] * (layers // 3)
    for layer, sizes in enumerate(shapes):
        yield ("weight", layer), sizes[0]
    for step in range(steps):
        for layer, (_, kept, first, second) in enumerate(shapes):
            yield from ((("a", step, layer), first), (("kept", step, layer), kept), (("b", step, layer), second))
            yield from ((("a", step, layer), 0), (("b", step, layer), 0))
        for layer, sizes in reversed(list(enumerate(shapes))):
            yield from ((("c", step, layer), sizes[1] + 4096), (("kept", step, layer), 0), (("c", step, layer), 0))


def varying_steps(steps, layers):
    """Training on batches of different lengths, so that no step repeats another."""
    rng = random.Random(2)
    for name, size in training_requests(steps, layers):
        if name[0] == "a" and name[2] == 0 and size:
            percent = rng.uniform(30, 100)
        yield name, size if name[0] == "weight" or not size else int(size * percent / 100) + 1


def chunk_lists(layers=6, chunks=150):
    """Each layer collects chunks, with temporaries between, and keeps them until the next has collected its own."""
    for layer in range(layers):
        for chunk in range(chunks):
            yield from (("temporary", 3 * MIB), ((layer, chunk), MIB), ("temporary", 0))
        yield from (((layer - 1, chunk), 0) for chunk in range(chunks) if layer)


def rebinding_layers(layers=32):
    """The sizes and lifetimes of `concat`'s layers: tight in each, with blocks that live on into the next."""
    sizes = [508, 508, 762, 762, 2064, 1016, 508, 540, 254, 128, 508, 508, 1016, 508, 508, 508, 508, 1016] * layers
    lives = [19, 28, 19, 19, 2, 2, 16, 2, 2, 13, 20, 19, 7, 4, 6, 2, 14, 13] * layers
    for index, size in enumerate(sizes):
        yield from ((old, 0) for old in range(max(index - 40, 0), index) if old + lives[old] == index)
        yield index, size * MIB


def growing_cache(tokens, layers=16):
    """Generation: for each token, each layer copies its cache into a longer one, so no size comes back."""
    for token in range(1, tokens + 1):
        for layer in range(layers):
            yield from (("query", MIB), ((layer, token), 4096 * token), ("scores", 128 * token))
            yield from (("query", 0), ("scores", 0))
            if token > 1:
                yield (layer, token - 1), 0


def trace_of(steps, **meta):
    builder, addresses, streams = Builder(), {}, {}
    for name, size, *stream in steps:
        address = addresses.setdefault(name, (len(addresses) + 1) << 32)
        if size:
            streams[name] = stream[0] if stream else 0
            builder.alloc(address, size, streams[name])
        else:
            builder.free(address, 0, streams[name])
    return builder.build(**meta)


def assert_no_overlap(trace, addresses):
    """By brute force, for the addresses that a replay gave."""
    live = {}
    for (recorded, size, _, _, kind), start in zip(trace.events.tolist(), addresses.tolist(), strict=True):
        if kind == 0:
            assert start % 256 == 0
            assert all(start + size <= other or end <= start for other, end in live.values())
            live[recorded] = start, start + size
        elif kind == 1:
            del live[recorded]
