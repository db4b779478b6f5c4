"""What the code that adapts a user's job is given, once torch is imported and before CUDA starts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from ..devices import DeviceError
from ..devices.torch_names import require
from .measurement import Measurement
from .settings import Settings


@dataclass
class Hooks:
    measurement: Measurement
    refuse: Callable[..., NoReturn]  # takes a finding's code and data, ends the process, and the trial is `unsupported`
    end_early: Callable[..., NoReturn]  # takes the code and data of the doubt that this leaves, and ends the process
    fail: Callable[[BaseException], NoReturn]  # ends the process with an error that a library would swallow
    settings_are_the_jobs: bool = True  # False while a library configures the allocator for itself
    at_end: list[Callable[[], None]] = field(default_factory=list)  # run after the totals are recorded
    _features: set[str] = field(default_factory=set)

    @property
    def settings(self) -> Settings:
        return self.measurement.settings

    @property
    def figures(self) -> dict[str, Any]:
        return self.measurement.capture.figures

    def found(self, code: str, **data: Any) -> None:
        self.measurement.capture.found(code, **data)

    def uses(self, feature: str) -> None:
        """Refuses a torch that lacks names for it: now, and at the end, when more of torch has been imported."""
        if feature not in self._features:
            self._features.add(feature)
            self.at_end.append(lambda: self._require(feature))
            self._require(feature)

    def _require(self, feature: str) -> None:
        try:
            require(feature)
        except DeviceError as error:
            self.refuse("cannot_run", reason=str(error))
