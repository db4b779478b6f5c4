"""All that the probe is told. It crosses to a job's processes as one JSON file."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..devices import Device

_FILE = "settings.json"


@dataclass(frozen=True)
class Settings:
    device: Device
    allocator: str
    backend: str  # package.module.Class
    allocator_options: dict[str, Any]
    budget_bytes: int  # context included
    real_numbers: bool
    cache_folder: str  # alloclab's own
    threads: int | None = None
    trace: bool = True
    measured: bool = True  # False in a run that only serves the measured one
    uneven_routing: bool = False

    # For a user's job. JobOptions explains those that it also has.
    cupy: bool = False
    own_allocator: bool = False
    own_fraction: bool = False
    steps: int | None = None
    whole_job: bool = False
    worst_luck: bool = True
    rank: int = 0
    every_rank: bool = False
    ranks_before: list[int] = field(default_factory=list)
    mail_folder: str = ""  # where the ranks that run in turn leave what they send
    other_side_but: list[str] | None = None
    answered_otherwise: list[str] = field(default_factory=list)
    levers: list[str] = field(default_factory=list)
    capped_bytes: int = 0
    native_folder: str = ""  # has lib/, with the native libraries
    plug_in_folder: str = ""  # where alloclab's own Python finds the backend's package
    own_python: str = ""

    def save(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, folder: Path) -> Settings:
        data = json.loads((folder / _FILE).read_bytes())
        device = Device(**data["device"] | {"capability": tuple(data["device"]["capability"])})
        return cls(**data | {"device": device})
