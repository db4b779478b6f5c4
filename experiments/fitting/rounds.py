"""Runs the trials of a search, a few at a time. Each round is a sweep, with a folder and MLflow runs of its own."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...devices.units import format_bytes
from ...trials.conclusion import Conclusion, conclude
from ...trials.errors import BadInput
from ...trials.records.files import LOG, UNCAPPED
from ...trials.records.result import Figures, Result, Vllm
from ...trials.stages.context import Context, complete
from ...trials.stages.uncapped import run_uncapped
from ..config.composed import Composed
from ..config.quoting import command_line
from ..config.resolve import resolve
from ..config.trials import check_trials
from ..config.user_command import command_suffix
from ..reports.recommendations import best_of, recommendations_of
from ..reports.sweep_data import Row, Sweep
from ..reports.terminal import row, say
from ..reports.terminal_sweep import print_recommendation

Execute = Callable[..., tuple[int, dict[Path, Result]]]  # commands.run.execute
_SEARCHED = ("device", "allocator", "value")


class FillsAnyCard(BadInput):
    def __init__(self, vllm: Vllm, value: int) -> None:
        super().__init__("vLLM fills any card: put {} in the command for its context, or give a list of devices")
        self.vllm, self.value = vllm, value


class Rounds:
    def __init__(self, command: str, folder: Path, execute: Execute) -> None:
        self._command, self.folder, self._execute = command, folder, execute
        self._numbers = itertools.count(1)
        self._rows: list[Row] = []

    def run(
        self, configs: Sequence[Composed], *, report: bool = True, may_fail: bool = False, **settings: Any
    ) -> list[Conclusion]:
        """A trial without an answer ends the search, since it may have been the answer. With `may_fail`, an error of
        the job's own does not."""
        folder = self.folder.with_name(f"{self.folder.name}-fit{next(self._numbers)}")
        folder.mkdir()
        placed = [
            replace(
                composed,
                config=composed.config | settings,
                folder=folder / str(index),
                sweep_folder=folder,
            )
            for index, composed in enumerate(configs)
        ]
        trial_set = check_trials(placed, need_by_default=False)
        code, results = self._execute(trial_set, self._command, report=report)
        if code > 1:  # a signal
            raise SystemExit(code)
        self._rows += [Row(t.name, t.params, t.overrides, t.folder, results[t.folder]) for t in trial_set.trials]
        conclusions = [Conclusion.of(results[composed.folder]) for composed in placed]
        for composed, each in zip(placed, conclusions, strict=True):
            if not (each.is_decided or (may_fail and each.status == "failed")):
                say(("fit has no answer", "bold red"), f", since this trial ended as {each.status}: {each.reason}")
                show(composed, [])
                raise SystemExit(1)
        return conclusions

    def best_among(self, answers: Sequence[Conclusion]) -> dict[str, Any]:
        """Prints the choice that a sweep of these trials would end in, and returns it for `--json`."""
        rows = [row for row in self._rows for each in answers if row.result is each.figures and each.fits_as_given]
        if not any(row.pace_s for row in rows):
            return {}
        keys = [key for key in _SEARCHED if key == "device" or len({row.value(key) for row in rows}) > 1]
        rows = [replace(row, name=row.label(keys)) for row in rows]
        found = recommendations_of(Sweep(self._command, "", "", keys, rows, len(rows)))
        say()
        print_recommendation((best := best_of(found)) or found[-1])
        if not (best and best.row):
            return {"best": None}
        return {"best": {key: best.row.params[key] for key in _SEARCHED if key in best.row.params}}

    def run_uncapped(self, composed: Composed, name: str) -> tuple[int, Path]:
        """The job on a virtual card that it cannot fill. Returns its peak live bytes, and its trace."""
        folder = self.folder / name
        run = complete(run_uncapped(Context.starting(resolve(composed), folder)))
        if "vllm" in run.figures:
            raise FillsAnyCard(run.figures["vllm"], composed.config["value"])
        if not (ended := conclude(None, [run])).fits:
            raise BadInput(f"the job ended as {ended.status}: {ended.reason}. See {folder / UNCAPPED / LOG}")
        if not (run.figures.get("peak_live_bytes") and run.trace):
            raise BadInput(f"the job never used the GPU, or left no trace. See {folder / UNCAPPED / LOG}")
        return run.figures["peak_live_bytes"], run.trace


def show(composed: Composed, doubts: Sequence[str]) -> None:
    """The command that runs this trial alone."""
    say((f"  {command_line([*composed.overrides, *command_suffix(composed)])}", "cyan"))
    for doubt in doubts:
        row("doubt", doubt)


def verb_of(conclusion: Conclusion) -> str:
    return conclusion.words + ("," if conclusion.open_doubts else "")


def spare_of(figures: Figures) -> str:
    """A pool reserves its whole cap, so for one only live bytes say anything."""
    if tokens := figures.get("kv_cache_tokens"):
        return f"vLLM has {tokens:,} tokens of KV, for requests of {figures['vllm']['context']:,}"
    text = f"{format_bytes(figures['cap_bytes'] - figures['peak_live_bytes'])} over live"
    unreserved = figures["cap_bytes"] - figures["peak_reserved_bytes"]
    return f"{text}, {format_bytes(unreserved)} over reserved" if unreserved else text
