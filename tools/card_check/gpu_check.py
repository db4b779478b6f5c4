"""`make gpu-check`: the same trials on this machine's card and on the virtual GPU. Needs neither Hydra nor MLflow."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, cast

from rich import box
from rich.console import Console
from rich.table import Table

from alloclab.devices import Device, DeviceError, discover
from alloclab.devices.units import MIB, format_bytes
from alloclab.trials.errors import BadInput
from alloclab.trials.records.fingerprint import versions
from alloclab.trials.records.result import Result, without_unknowns
from alloclab.trials.trial_process import TrialProcess

from .card_side import CardSide, Measured
from .driver_costs import check_driver
from .specs import FOUR_LAYERS, spec_of
from .speed import check_formats, check_kernels

Row = tuple[str, Result, Result]  # a trial's name, its result on the card, and that of its virtual trial

_SIDE = "card.json"
_PROGRAMS = Path(__file__).parent / "programs.py"
GENERATION = FOUR_LAYERS | {"tokens": 8192, "num_gpu_blocks": 2, "repeats": 1}
_SCRIPT = {"workload": "script", "workload.path": str(_PROGRAMS), "workload.environment": "own"}
_ALLOCATORS = {
    f"{name}-layerwise": GENERATION | {"allocator": name}
    for name in ("caching", "expandable", "rmm", "arena", "planned", "remap")
}
_SCRIPTS = {
    "caching-compiled": _SCRIPT | {"workload.args": "compiled", "budget": "7GiB"},
    "caching-cnn": _SCRIPT | {"workload.args": "cnn", "budget": "7GiB"},
    # A pool at utilization=1 must leave room for the kernels that load later.
    "arena-whole_card": _SCRIPT | {"workload.args": "cnn", "allocator": "arena", "utilization": 1},
}
TRIALS: dict[str, dict[str, Any]] = {
    **_ALLOCATORS,
    "caching-streaming": GENERATION | {"runtime": "streaming"},
    "caching-concat": GENERATION | {"runtime": "concat"},
    "caching-transformers": GENERATION | {"workload": "transformers"},
    **_SCRIPTS,
}
_SETS = {"trials": TRIALS, "allocators": _ALLOCATORS, "scripts": _SCRIPTS}
_COMPARED = ("peak_live_bytes", "peak_reserved_bytes", "allocations", "h2d_bytes")
_TOLERANCE = 0.01  # for the sizes among those. A card's autotuner makes allocations of its own
_FEATURES = "tests/allocators/test_features.py"
_ALIASES = "tests/devices/test_on_device.py::test_no_two_blocks_share_memory_on_a_real_gpu"
_TESTS = (
    _FEATURES,
    "tests/devices/test_on_device.py",
    "tests/devices/test_real_gpu.py",
    "tests/runtime/test_triton_kernels.py",
)
_SUITES = [
    f"tests/on_device/test_{name}.py"
    for name in ("contract", "logits", "attention", "turns", "shared_memory", "graphs", "adapted")
]


def _virtual_trial(card: Device, name: str, on_card: Result, folder: Path) -> Result:
    """It gets the cap that the card's trial had, whatever the card's context and its other processes took."""
    spec = spec_of(TRIALS[name] | {"device": "rtx3090"}, folder)
    budget_bytes = on_card.get("budget_bytes", spec.budget_bytes)
    if "cap_bytes" in on_card:
        budget_bytes = on_card["cap_bytes"] + card.context_bytes
    spec = replace(spec, device=card.as_virtual(), budget_bytes=budget_bytes)
    return TrialProcess(spec, folder / name / "virtual").wait()


def measure_card(names: Sequence[str], folder: Path) -> CardSide:
    """Saves what it has after each trial, since a borrowed machine may not last."""
    card = discover.require_real_gpu()
    asked = subprocess.run([sys.executable, "-P", _PROGRAMS, "context"], stdout=subprocess.PIPE, text=True)
    context_bytes = int(asked.stdout) - card.others_bytes if asked.returncode == 0 else None
    side = CardSide(card, context_bytes, {**versions(), "driver_cuda": discover.driver().cuda_version}, {})
    for name in names:
        print(f"{name} on the card", file=sys.stderr)
        result: dict[str, Any] = dict(TrialProcess(spec_of(TRIALS[name], folder), folder / name / "card").wait())
        side.trials[name] = Measured(
            **{each.name: result[each.name] for each in fields(Measured) if each.name in result}
        )
        side.save(folder / _SIDE)
    return side


def _differences(rows: Sequence[Row]) -> list[str]:
    return [
        f"{name}: the virtual trial's {key} is {virtual.get(key, 0):,}, which is over {_TOLERANCE:.0%} from the card's "
        f"{card[key]:,}"
        for name, card, virtual in rows
        for key in _COMPARED
        if key.endswith("_bytes") and key in card and abs(virtual.get(key, 0) - card[key]) > _TOLERANCE * card[key]
    ]


def table_of(rows: Sequence[Row]) -> Table:
    columns = "trial", "status", "peak live MiB", "peak reserved MiB", "allocations", "copied MiB", "plan hits"
    table = Table(*columns, box=box.MARKDOWN, caption="On the card, and in brackets how far the virtual GPU is off")
    for name, card, virtual in rows:
        cells = [name, card["status"] + ("" if card["status"] == virtual["status"] else f" ({virtual['status']})")]
        for key in _COMPARED:
            unit = MIB if key.endswith("_bytes") else 1
            off = f" ({(virtual[key] - card[key]) / unit:+,.1f})" if key in card and key in virtual else ""
            cells.append(f"{card[key] / unit:,.0f}{off}" if key in card else "")
        hit_rate = card.get("plan_hit_rate")
        table.add_row(*cells, "" if hit_rate is None else f"{hit_rate:.1%}")
    return table


def _remarks(side: CardSide, rows: Sequence[Row]) -> list[str]:
    measured = "could not be measured" if side.context_bytes is None else f"is {format_bytes(side.context_bytes)}"
    remarks = [f"The context {measured}; trials allow {format_bytes(side.device.context_bytes)} for it."]
    for name, card, virtual in rows:
        sides = (("card", card), ("virtual GPU", virtual))
        remarks += [f"{name}, {which}: {result['reason']}" for which, result in sides if "reason" in result]
    if (theirs := side.versions.get("torch")) != (ours := versions().get("torch")):
        remarks.append(f"The card ran torch {theirs} and the virtual GPU {ours}, which may itself make a difference.")
    return remarks + _differences(rows)


def _has_failed(side: CardSide, rows: Sequence[Row]) -> bool:
    statuses = {result["status"] for _, *results in rows for result in results}
    return side.context_bytes is None or statuses != {"ok"} or bool(_differences(rows))


def _check_trials(names: Sequence[str], saved: Path | None, folder: Path) -> int:
    side = CardSide.load(saved) if saved else measure_card(names, folder)
    discover.require_virtual_host()
    measured = {
        name: cast(Result, without_unknowns(asdict(side.trials[name]))) for name in TRIALS if name in side.trials
    }
    rows = [(name, result, _virtual_trial(side.device, name, result, folder)) for name, result in measured.items()]
    places = f"The card's side: {saved or folder / _SIDE}", f"Results and traces: {folder}"
    Console(width=160, markup=False).print(side.device.label, table_of(rows), *_remarks(side, rows), *places, sep="\n")
    return int(_has_failed(side, rows))


def _run_tests(*tests: str) -> int:
    discover.require_real_gpu()  # or they would all skip, and pass
    return int(subprocess.run([sys.executable, "-m", "pytest", "-m", "gpu", *tests]).returncode != 0)


def _collect_tests() -> int:
    """Whether this environment has all that the tests import, with the suites that they start. It needs no card."""
    collect = [sys.executable, "-m", "pytest", "--collect-only", "-qq"]
    on_device = os.environ | {"ALLOCLAB_TEST_ON": "virtual:caching"}
    runs = subprocess.run([*collect, "-m", "gpu", *_TESTS]), subprocess.run([*collect, *_SUITES], env=on_device)
    return int(any(run.returncode for run in runs))


def main(arguments: Sequence[str] = ()) -> int:
    names = "tests", "features", "collect", "driver", "kernels", "formats", *_SETS, *TRIALS
    parser = argparse.ArgumentParser(prog="python -m tools.card_check.gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(names)}; by default, trials")
    parser.add_argument("--compare", type=Path, metavar="FILE", help="a card's saved side; this needs no GPU")
    options = parser.parse_args(arguments)
    chosen, status = options.parts or ["trials"], 0
    if unknown := [name for name in chosen if name not in names]:
        parser.error(f"{unknown[0]} is not one of {', '.join(names)}")
    folder = Path("outputs", time.strftime("gpu-check-%Y-%m-%d-%H-%M-%S")).absolute()
    try:
        if "tests" in chosen:
            status = _run_tests(*_TESTS)
        elif "features" in chosen:
            status = _run_tests(_FEATURES, _ALIASES)
        if "driver" in chosen:
            status |= check_driver(discover.require_real_gpu())
        if "collect" in chosen:
            status |= _collect_tests()
        if "kernels" in chosen:
            status |= check_kernels(discover.require_real_gpu())
        if "formats" in chosen:
            status |= check_formats(discover.require_real_gpu(), folder)
        if trials := [each for each in TRIALS if any(each in _SETS.get(name, [name]) for name in chosen)]:
            status |= _check_trials(trials, options.compare, folder)
    except (DeviceError, BadInput) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
