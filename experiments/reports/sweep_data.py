"""A sweep as its folder records it."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import BadInput
from ..files import SWEEP, Result, read_result, write_json
from ..plan import Plan

VERSION = 1


def seconds_of(result: Result) -> float | None:
    """Of the whole generation: estimated on a virtual GPU, measured elsewhere."""
    steps = result.get("new_tokens", 1) - 1
    if result["status"] != "ok":
        return None
    if "est_prefill_s" in result:
        return result["est_prefill_s"] + steps * result.get("est_decode_s_per_token", 0)
    if "prefill_tokens_per_s" in result:
        return result["tokens"] / result["prefill_tokens_per_s"] + (steps and steps / result["decode_tokens_per_s"])
    return None


@dataclass(frozen=True)
class Row:
    name: str
    params: dict[str, Any]
    overrides: list[str]
    folder: Path
    result: Result

    @property
    def fits(self) -> bool:
        return self.result["status"] == "ok"

    @property
    def seconds(self) -> float | None:
        return seconds_of(self.result)

    @property
    def working_bytes(self) -> int | None:
        """Peak live without resident KV, which refills whatever other settings free."""
        peak = self.result.get("peak_live_bytes")
        return None if peak is None or not self.fits else peak - self.result.get("resident_kv_bytes", 0)

    @property
    def basis(self) -> str:
        return {"cuda": "real GPU", "virtual": "virtual GPU", "cpu": "CPU"}.get(self.result.get("device_kind", ""), "")

    @property
    def time_basis(self) -> str:
        return f"{'estimated' if 'est_prefill_s' in self.result else 'measured'}, {self.basis}"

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


def write_manifest(plan: Plan, command: str, sweep_id: str) -> None:
    assert plan.sweep_folder
    trials = [
        {"name": each.name, "params": each.params, "overrides": each.overrides}
        | {"folder": os.path.relpath(each.folder, plan.sweep_folder)}
        for each in plan.trials
    ]
    facts = {"command": command, "sweep_id": sweep_id, "experiment": plan.experiment, "varying": plan.varying}
    write_json(plan.sweep_folder / SWEEP, {"format_version": VERSION, **facts, "trials": trials})


def read_sweep(folder: Path) -> Sweep:
    try:
        manifest = json.loads((folder / SWEEP).read_bytes())
        if manifest["format_version"] != VERSION:
            raise ValueError("a newer alloclab wrote it")
        rows = [
            Row(each["name"], each["params"], each["overrides"], folder / each["folder"], result)
            for each in manifest["trials"]
            if (result := read_result(folder / each["folder"]))
        ]
        facts = (manifest[key] for key in ("command", "sweep_id", "experiment", "varying"))
        return Sweep(*facts, rows=rows, planned=len(manifest["trials"]))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BadInput(f"{folder} is not a sweep's folder, with a {SWEEP} and its results: {error}") from error
