"""Made-up request streams. A step is (name, bytes) or (name, bytes, stream); 0 bytes frees that name."""

import random

from alloclab.devices.units import MIB
from alloclab.traces.builder import Builder


def any_size(rng):
    return rng.randint(1, rng.choice([600, 70_000, 3 * MIB, 40 * MIB]))


def random_requests(seed, count, most_live=120):
    rng, live = random.Random(seed), []
    for name in range(1, count + 1):
        if len(live) > rng.randrange(most_live):
            yield live.pop(rng.randrange(len(live))), 0
        else:
            live.append(name)
            yield name, any_size(rng)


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
