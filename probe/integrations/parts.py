"""What an integration is given, once torch is imported."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..hooks import Hooks
from ..levers.job import Job
from ..training.phases import Phases
from ..training.steps import StepCounter
from ..values.host_values import host_values


@dataclass(frozen=True)
class Parts:
    hooks: Hooks
    counter: StepCounter
    phases: Phases
    levers: Job | None  # None without levers
    shapes_only: bool = field(default_factory=lambda: host_values() is not None)
