"""Graphs, and rounded KV and weights, on a real card: measured speed, beside the estimate and beside transformers."""

from __future__ import annotations

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from alloclab.devices import Device, discover
from alloclab.devices.presets import preset_like
from alloclab.trials.records.figures import decode_s_per_token, prefill_s
from alloclab.trials.records.result import Result
from alloclab.trials.trial_process import TrialProcess

from .specs import FOUR_LAYERS, spec_of

_TOLERANCE = 0.01  # of the largest number in a result: ten times what float16 loses
_JOB = FOUR_LAYERS | {"tokens": 32768, "new_tokens": 33, "trace": False}  # with all KV on the card
_FORMATS: dict[str, dict[str, Any]] = {
    "transformers": {"workload": "transformers"},
    "exact": {},
    "exact-eager": {"runtime.graphs": False},
    "k8v8": {"kv_format": "k8v8"},
    "k8v8-int8": {"kv_format": "k8v8", "weight_format": "int8"},
    "k8v8-int8-eager": {"kv_format": "k8v8", "weight_format": "int8", "runtime.graphs": False},
}


def check_kernels(card: Device) -> int:
    """Each kernel alone. Returns 1 if one does not run, or differs from its reference."""
    done = subprocess.run([sys.executable, "-m", f"{__package__}.kernel_times"], stdout=subprocess.PIPE)
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    wrong = [each for each in kernels if not each["error"] <= _TOLERANCE]
    remarks = [f"{each['name']} is {each['error']:.1%} from its reference" for each in wrong]
    _show(card, kernel_table(kernels, preset_like(card)), remarks)
    return int(done.returncode != 0 or bool(wrong))


def kernel_table(kernels: list[dict[str, Any]], preset: Device | None) -> Table:
    columns = "kernel", "µs", "least µs", "GB/s", "reference, µs", "transformers' operator in 16 bits, µs"
    table = Table(*columns, box=box.MARKDOWN, caption="Measured, but for the least: one pass over what is read")
    for each in kernels:
        estimate_s = preset and each["read_bytes"] / (preset.memory_share * preset.memory_gb_s * 1e9)
        seconds = each["kernel_s"], estimate_s, each["reference_s"], each["exact_s"]
        times = [_cell(figure, 1e6) for figure in seconds]
        table.add_row(each["name"], *times[:2], f"{each['read_bytes'] / each['kernel_s'] / 1e9:,.0f}", *times[2:])
    return table


def check_formats(card: Device, folder: Path) -> int:
    """Whole trials. Returns 1 if one does not end as ok."""
    columns = "trial", "prefill ms", "estimated", "decode ms a token", "estimated"
    table = Table(*columns, box=box.MARKDOWN, caption=f"Four layers of Llama 3.1 8B, {_JOB['tokens']:,} tokens")
    preset = preset_like(card) if discover.can_host_virtual() else None
    remarks, status = [], 0
    for name, changes in _FORMATS.items():
        print(f"{name} on the card", file=sys.stderr)
        spec = spec_of(_JOB | changes, folder)
        results = [TrialProcess(spec, folder / name / "card").wait()]
        if preset:
            results.append(TrialProcess(replace(spec, device=preset), folder / name / "preset").wait())
        table.add_row(name, *_times_of(*results))
        remarks += [f"{name}: {each['reason']}" for each in results if each["status"] != "ok"]
        remarks += [f"{name}: {note}" for note in results[0].get("notes", [])]
        status |= any(each["status"] != "ok" for each in results)
    _show(card, table, [*remarks, f"Results: {folder}"])
    return status


def _times_of(measured: Result, estimated: Result | None = None) -> list[str]:
    sides = measured, estimated
    figures = prefill_s, decode_s_per_token
    return [_cell(figure(side), 1e3) if side else "" for figure in figures for side in sides]


def _cell(seconds: float | None, units_a_second: float) -> str:
    return f"{seconds * units_a_second:,.2f}" if seconds else ""


def _show(card: Device, table: Table, remarks: list[str]) -> None:
    if not preset_like(card):
        remarks = ["This card has no preset, and so no rates to estimate by.", *remarks]
    Console(width=160, markup=False).print(card.label, table, *remarks, sep="\n")
