"""Random requests, from a byte to 40 MiB."""

from __future__ import annotations

import random
from collections.abc import Iterator

from ...devices.units import MIB


def any_size(rng: random.Random) -> int:
    return rng.randint(1, rng.choice([600, 70_000, 3 * MIB, 40 * MIB]))


def random_requests(seed: int, count: int, most_live: int = 120) -> Iterator[tuple[int, int]]:
    """Each is a name and its bytes. 0 bytes frees that name."""
    rng, live = random.Random(seed), []
    for name in range(1, count + 1):
        if len(live) > rng.randrange(most_live):
            yield live.pop(rng.randrange(len(live))), 0
        else:
            live.append(name)
            yield name, any_size(rng)
