"""`alloclab contract allocator=NAME`: whether an allocator keeps the rules that every allocator must."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...devices.units import GIB, format_bytes
from ...trials.child import PARENT_VARIABLE, describe_exit, module_command
from ...trials.contract.worker import BUDGET_BYTES
from ...trials.errors import BadInput
from ...trials.records.files import SPEC, write_json
from ..config.compose import composed_aside
from ..config.composed import Composed
from ..config.trials import Trial, check_trials
from ..reports.terminal import device_of, row, say

_KEYS = ("allocator", "device", "timeout_s")
_TIMEOUT_S = 120  # for each rule
_LEAST_CARD_BYTES = BUDGET_BYTES + GIB
_COLOURS = {"ok": "green", "failed": "red", "skipped": "yellow"}


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="alloclab contract",
        usage="%(prog)s [--config-dir FOLDER] allocator=NAME [allocator.OPTION=VALUE] [device=NAME] [timeout_s=N]",
        description="Run the contract suite on an allocator. Exit with 1 if it breaks a rule.",
    )
    counts: Counter[str] = Counter()
    with composed_aside(parser.parse_known_args(arguments)[1]) as configs:
        trial = _one_trial(configs)
        for text, status, reason in _outcomes(trial):
            if status == "unsupported":
                raise BadInput(reason)
            counts[status] += 1
            say((f"{status:<7} ", _COLOURS[status]), text)
            if reason:
                row("why", reason)
    facts = trial.spec.first_figures()
    is_model = trial.spec.allocator.create().source(trial.spec.device) == "model"
    tally = ", ".join(f"{count} {status}" for status, count in counts.items())
    say((f"{trial.spec.allocator.name}{' (model)' * is_model}: {tally}", "bold"))
    row("device", device_of(facts | {"real_numbers": True}))
    return int("failed" in counts)


def _one_trial(configs: Sequence[Composed]) -> Trial:
    if len(configs) != 1 or configs[0].sweep_folder:
        raise BadInput("contract checks one allocator: give one value for each key, and no -m or experiment")
    given = configs[0].given
    if others := [key for key in given if key.partition(".")[0] not in (*_KEYS, "hydra")]:
        raise BadInput(f"{others[0]} has no part in the contract, which takes {', '.join(_KEYS)}")
    if not any(key.startswith("allocator") for key in given):
        raise BadInput("name the allocator, as in: contract --config-dir FOLDER allocator=NAME")
    (trial,) = check_trials(configs).trials
    if trial.spec.device.kind == "cpu" or trial.spec.device.total_bytes < _LEAST_CARD_BYTES:
        raise BadInput(f"the contract needs a card of at least {format_bytes(_LEAST_CARD_BYTES)}: give device=rtx3090")
    return trial if "timeout_s" in given else replace(trial, spec=replace(trial.spec, timeout_s=_TIMEOUT_S))


def _outcomes(trial: Trial) -> Iterator[list[str]]:
    trial.folder.mkdir(parents=True, exist_ok=True)
    write_json(trial.folder / SPEC, trial.spec.to_json())
    command = [*module_command("contract.worker"), str(trial.folder)]
    environment = os.environ | {PARENT_VARIABLE: str(os.getpid())}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, start_new_session=True) as worker:
        try:
            yield from map(json.loads, worker.stdout or ())
            if code := worker.wait():
                yield ["The suite runs to its end", "failed", f"its process {describe_exit(code)}"]
        finally:
            worker.kill()
