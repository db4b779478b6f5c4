"""Limits the planner's work by counting it, so that a plan does not depend on a machine's speed or load."""

from __future__ import annotations


class Allowance:
    """The steps that some work may still take. Work that has begun may overdraw it."""

    def __init__(self, steps: float, whole: Allowance | None = None) -> None:
        self.left, self._whole = int(steps), whole

    @property
    def is_spent(self) -> bool:
        return self.left <= 0

    def spend(self, steps: int) -> None:
        self.left -= steps
        if self._whole is not None:
            self._whole.spend(steps)

    def part(self, steps: float) -> Allowance:
        """At most `steps` of this allowance. What is spent from the part is spent from the whole too."""
        return Allowance(min(steps, self.left), self)
