"""The planned allocator, with a plan from an uncapped run or from a file."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .interface import AllocatorError
from .offsets import AtOffsets
from .plan import Plan, PlanError


@dataclass
class Planned(AtOffsets):
    plan: str | None = None  # a saved plan; a trial without one makes its own
    cache: bool = True  # whether a trial may reuse the plan of an identical one

    def __post_init__(self) -> None:
        if not isinstance(self.cache, bool):
            raise ValueError(f"cache must be true or false, not {self.cache!r}")
        try:
            self.in_use = None if self.plan is None else Plan.load(Path(str(self.plan)).expanduser())
        except PlanError as error:
            raise ValueError(f"plan: {error}") from error

    def columns(self) -> bytes:
        if self.in_use is None:
            raise AllocatorError("the planned allocator has no plan: pass plan=FILE, the plan.zip of a trial")
        return self.in_use.requests["bytes"].tobytes() + self.in_use.requests["offset"].tobytes()

    def details(self) -> dict[str, Any]:
        return {"plan_bytes": self.in_use and self.in_use.size_bytes} | super().details()
