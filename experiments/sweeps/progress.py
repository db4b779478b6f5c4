"""The one line at the foot of a terminal that shows how far a command's trials are."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column

from ..reports.terminal import printable


class ProgressLine:
    def __init__(self, trials: int) -> None:
        console, self._trials = Console(stderr=True, force_jupyter=False), trials
        words = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1))
        self._progress = Progress(
            BarColumn(12),
            TimeElapsedColumn(),
            words,
            console=console,
            transient=True,
            expand=True,
            redirect_stdout=False,
            disable=not sys.stderr.isatty() or console.is_dumb_terminal,  # rich takes FORCE_COLOR for a terminal
        )
        self._task, self._is_shown = self._progress.add_task("", total=trials), False

    def show(self, done: int, running: Sequence[tuple[str, str, float]]) -> None:
        """Each running trial is its name, its phase and the share of it that is done."""
        words = [f"{done} of {self._trials} done"] if self._trials > 1 else []
        words += [f"{phase}: {name}" for name, phase, _ in running[:1]]
        completed = done + 0.999 * sum(share for *_, share in running)  # at the total, the clock would stop
        self._progress.update(
            self._task, description=" ".join(printable(", ".join(words)).split()), completed=completed
        )
        if not self._is_shown and not self._progress.disable:
            self._progress.start()
            self._is_shown = True

    def hide(self) -> None:
        """Call before anything else is printed: the line is redrawn by erasing what is under the cursor."""
        if self._is_shown:
            self._progress.stop()
            self._is_shown = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.hide()
