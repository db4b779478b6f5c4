"""Lets transformers' `generate` leap to its last token, and works out the totals of the tokens that did not run."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from ..worker.session import Session

Totals = tuple[float, float, float]  # estimated seconds, and the bytes copied to and from the card


class Decoding:
    def __init__(self, session: Session) -> None:
        self._session, self._leaping = session, None
        self._tokens: list[tuple[int, Totals]] = []  # the length at each token that ran, and the totals until then
        if session.gpu and not session.spec.real_numbers:
            from ...probe.leaping import Leaping

            self._leaping = Leaping(session)

    @contextmanager
    def leaping(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self._leaping:
                self._leaping.finish()

    def at_token(self, length: int) -> None:
        """The prefill is over by the first call, and so is run in full."""
        if self._leaping:
            self._leaping.start()
        if gpu := self._session.gpu:
            self._tokens.append((length, (self._session.seconds(), gpu.counters.h2d_bytes, gpu.counters.d2h_bytes)))

    def left_out(self) -> Totals:
        """A token's cost is a straight line in the length, so those of a leap cost the mean of its two sides."""
        gaps = [(end - start, before, after) for (start, before), (end, after) in itertools.pairwise(self._tokens)]
        missing = [0.0, 0.0, 0.0]
        for index, (tokens, before, after) in enumerate(gaps):
            sides = [each for each in gaps[max(index - 1, 0) : index + 2] if each[0] == 1] if tokens > 1 else []
            for part in range(len(missing)) if sides else ():
                a_token = sum(end[part] - start[part] for _, start, end in sides) / len(sides)
                missing[part] += tokens * a_token - (after[part] - before[part])
        return missing[0], missing[1], missing[2]
