"""A sweep as its folder records it."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ...trials.conclusion import Conclusion
from ...trials.errors import BadInput
from ...trials.records.figures import cost_of, is_estimated, sample_s, whole_peak_bytes, whole_s
from ...trials.records.files import RESULT, SWEEP, read_json, read_result, write_json
from ...trials.records.result import Result, cards_of
from ...trials.records.result_shape import is_sentences
from ..config.quoting import override_for
from ..config.trials import TrialSet
from .measures import PREFILL, SPEED, TIMES, Time, is_lossy

VERSION = 1
BASES = {"cuda": "real GPU", "virtual": "virtual GPU", "cpu": "CPU"}


@dataclass(frozen=True)
class Row:
    name: str
    params: dict[str, Any]
    overrides: list[str]
    folder: Path
    result: Result

    def value(self, key: str) -> str:
        """As it is typed. Empty for an option that this trial's choices lack."""
        value = self.params.get(key, "")
        return str(value).lower() if isinstance(value, bool) else str(value)

    def label(self, keys: Sequence[str]) -> str:
        return " ".join(f"{key}={self.value(key)}" for key in keys if key in self.params)

    @cached_property
    def conclusion(self) -> Conclusion:
        return Conclusion.of(self.result)

    @property
    def fits(self) -> bool:
        return self.conclusion.fits

    @property
    def doubts(self) -> list[str]:
        return self.conclusion.doubts

    @property
    def is_lossy(self) -> bool:
        return is_lossy(self.result)

    @property
    def style(self) -> str:
        """Its class in the page."""
        return "doubted" if self.fits and self.doubts else self.conclusion.status

    @property
    def seconds(self) -> float | None:
        return whole_s(self.result)

    @property
    def pace_s(self) -> float | None:
        """Of one sample. Where they were not counted, of a step, or else of the whole job."""
        return sample_s(self.result) or self.seconds or (self.result.get("est_total_s") if self.fits else None)

    @property
    def cards(self) -> int:
        return cards_of(self.result)

    @property
    def cost(self) -> float | None:
        """Of what `pace_s` is the time of."""
        return cost_of(self.result, self.pace_s)

    @property
    def working_bytes(self) -> int | None:
        """Peak live without resident KV, which refills whatever other settings free."""
        return self.memory_bytes(by_cap=False) if self.fits else None

    def memory_bytes(self, by_cap: bool) -> int | None:
        """Without resident KV: its least cap, or else its whole job's peak. Compare trials on one footing only."""
        whole = self.result["min_budget_bytes"] if by_cap else whole_peak_bytes(self.result)
        return None if whole is None else whole - self.result.get("resident_kv_bytes", 0)

    @property
    def basis(self) -> str:
        return BASES.get(self.result.get("device_kind", ""), "")

    @property
    def time_source(self) -> str:
        return "estimated" if is_estimated(self.result) else "measured"

    @property
    def time_basis(self) -> str:
        return f"{self.time_source}, {self.basis}"

    @property
    def allocator(self) -> str:
        return self.result.get("allocator", "") + (" (model)" if self.result.get("allocator_source") == "model" else "")


@dataclass(frozen=True)
class Sweep:
    command: str
    sweep_id: str
    experiment: str
    varying: list[str]
    rows: list[Row]  # those with a result
    planned: int
    damaged: list[Path] = field(default_factory=list)  # results that cannot be read

    @cached_property
    def _numbers(self) -> dict[int, int]:
        return {id(row): number for number, row in enumerate(self.rows)}

    @cached_property
    def times(self) -> list[Time]:
        """Those to compare. Generations of one batch size have no speed beyond their prefill and decode."""
        found = [time for time in TIMES if any(time.seconds_of(row.result) for row in self.rows)]
        is_implied = PREFILL in found and not {"batch", "workload"} & set(self.varying)
        return [time for time in found if not (time is SPEED and is_implied)]

    def number_of(self, row: Row) -> int:
        """Its place among the rows, by which a report's address names it."""
        return self._numbers[id(row)]


def grouped(rows: Sequence[Row], key: Callable[[Row], str]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def have_least_caps(rows: Sequence[Row]) -> bool:
    return all("min_budget_bytes" in row.result for row in rows)


def write_manifest(plan: TrialSet, command: str, sweep_id: str) -> None:
    assert plan.sweep_folder
    trials = [
        {"name": each.name, "params": each.params, "overrides": each.overrides}
        | {"folder": os.path.relpath(each.folder, plan.sweep_folder)}
        for each in plan.trials
    ]
    facts = {"command": command, "sweep_id": sweep_id, "experiment": plan.experiment, "varying": plan.varying}
    write_json(plan.sweep_folder / SWEEP, {"format_version": VERSION, **facts, "trials": trials})


def read_sweep(folder: Path) -> Sweep:
    if not os.path.isfile(folder / SWEEP):
        raise BadInput(f"{folder} is not a sweep's folder: it has no {SWEEP}")
    manifest = read_json(folder / SWEEP)
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise BadInput(f"a newer alloclab wrote {folder / SWEEP}")
    if version != VERSION or not _is_manifest(manifest):
        raise BadInput(f"{folder / SWEEP} is damaged: run the sweep again. `explain` still reads each trial's folder")
    rows, damaged = [], []
    for each in manifest["trials"]:
        place = folder / each["folder"]
        if result := read_result(place):
            rows.append(Row(each["name"], each["params"], _overrides_of(each), place, result))
        elif (place / RESULT).exists():
            damaged.append(place / RESULT)
    facts = (manifest[key] for key in ("command", "sweep_id", "experiment", "varying"))
    return Sweep(*facts, rows=rows, planned=len(manifest["trials"]), damaged=damaged)


def _is_manifest(data: dict[str, Any]) -> bool:
    texts = [data.get(key) for key in ("command", "sweep_id", "experiment")]
    if not (is_sentences(texts) and is_sentences(data.get("varying")) and isinstance(data.get("trials"), list)):
        return False
    return all(
        isinstance(each, dict)
        and is_sentences([each.get("name"), each.get("folder")])
        and is_sentences(each.get("overrides"))
        and isinstance(each.get("params"), dict)
        for each in data["trials"]
    )


def _overrides_of(trial: dict[str, Any]) -> list[str]:
    """Stored sweeps may have the prompt in Hydra's quotes, which a command line takes for part of it."""
    if not isinstance(prompt := trial["params"].get("prompt"), str):
        return trial["overrides"]
    return [override_for("prompt", prompt) if each.startswith("prompt=") else each for each in trial["overrides"]]
