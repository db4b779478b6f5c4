"""One trial's config as plain data, which can be checked and run without Hydra."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any


@dataclass
class Composed:
    config: dict[str, Any]
    choices: dict[str, str]  # group -> the option chosen
    given: list[str]  # the keys that were overridden
    folder: Path
    sweep_folder: Path | None = None
    overrides: list[str] = field(default_factory=list)  # as a single trial's command line would have them
    launcher: dict[str, Any] | None = None  # `hydra.launcher`, if the sweep is submitted as jobs
    stray: set[str] = field(default_factory=set)  # options that were given and that its choices lack
    compose_with: Callable[[Mapping[str, Any]], Composed] | None = field(default=None, compare=False, repr=False)

    @property
    def remote(self) -> bool:
        """Whether it will run on another machine, which may have a GPU though this one has none."""
        return self.launcher is not None

    def changed(self, changes: Mapping[str, Any]) -> Composed:
        """As if these overrides had been given too. Their values are names, numbers and flags."""
        assert self.compose_with, "only a config that Hydra composed can be composed again"
        return replace(self.compose_with(changes), folder=self.folder, sweep_folder=self.sweep_folder)
