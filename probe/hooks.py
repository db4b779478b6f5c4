"""What the code that adapts a user's job is given, once torch is imported and before CUDA starts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn

from ..trials.records.options import ScriptOptions
from ..trials.records.result import DoubtCode, add_doubt
from ..trials.worker.session import Session


@dataclass
class Hooks:
    session: Session
    options: ScriptOptions
    refuse: Callable[[str], NoReturn]  # ends the process, and makes the trial `unsupported` for this reason
    end_early: Callable[[], NoReturn]  # ends the process as a success: all that matters has been seen
    at_end: list[Callable[[], None]] = field(default_factory=list)  # run after the totals and the trace are saved

    def note(self, text: str) -> None:
        _add(self.session.result["notes"], text)

    def inexact(self, text: str) -> None:
        _add(self.session.result.setdefault("inexact", []), text)

    def doubt(self, code: DoubtCode, text: str) -> None:
        add_doubt(self.session.result, code, text)


def _add(remarks: list[str], text: str) -> None:
    if text not in remarks:
        remarks.append(text)
