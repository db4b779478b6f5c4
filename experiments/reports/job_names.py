"""The heading of a page: what was run, and on what."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Sequence

from ...trials.listing import first_few, shortened
from ...trials.workloads import GENERATING
from ..config.user_command import split_command
from .sweep_data import Row

_LONGEST, _MOST_LISTED = 90, 3


def job_name(rows: Sequence[Row]) -> str:
    """Such as "Llama-3.1-8B-Instruct in our runtime, 65,536 tokens, on rtx3090"."""

    def listed(part_of: Callable[[Row], str]) -> str:
        return first_few(list(filter(None, dict.fromkeys(map(part_of, rows)))), _MOST_LISTED)

    tokens, devices = listed(_tokens), listed(_device)
    parts = listed(_program), tokens and f"{tokens} tokens", devices and f"on {devices}"
    return ", ".join(filter(None, parts)) or "No trial has a result"


def _program(row: Row) -> str:
    kind, params = row.params.get("workload.kind"), row.params
    if kind in GENERATING:
        model = str(params.get("model.name", "")).rstrip("/").rpartition("/")[2]
        return f"{model} in {'our runtime' if kind == 'inference' else kind}"
    text = shlex.join(split_command(row.overrides)[1]) or str(params.get("workload.path", ""))
    return shortened(" ".join((f"A replay of {text}" if kind == "snapshot" else text).split()), _LONGEST)


def _device(row: Row) -> str:
    return "" if row.params.get("workload.kind") == "snapshot" else row.result.get("device", "")


def _tokens(row: Row) -> str:
    generates = row.params.get("workload.kind") in GENERATING
    tokens = row.result.get("tokens", row.params.get("tokens"))
    return f"{tokens:,}" if generates and isinstance(tokens, int) else ""
