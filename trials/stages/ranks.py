"""One run of a job. Under `rank=auto` its ranks run in turn, and the fullest gives the result."""

from __future__ import annotations

import shutil
from dataclasses import replace
from pathlib import Path
from typing import cast

from ...devices.units import format_bytes
from ..records.files import INPUTS, LOG, PLAN, PROGRESS, RANKS, SHARED_BY_RANKS, TRACE, write_result
from ..records.options import ScriptOptions
from ..records.result import DoubtCode, Result, add_doubt
from ..records.spec import INTERRUPTED, TrialSpec
from ..rehearsal.inputs import add_inputs
from ..rehearsal.keeper import Keeper
from ..rehearsal.layer import remove_tree
from .context import Context, Steps

_MOST_RANKS = 16
_OF_A_RANK = (LOG, PROGRESS, TRACE)


def run_ranks(context: Context, spec: TrialSpec, folder: Path, stage: str = "", deadline: float = 0) -> Steps[Result]:
    if not (isinstance(spec.options, ScriptOptions) and spec.options.every_rank):
        result = yield from context.wait(context.start(spec, folder), stage, deadline)
        _weigh_other_contexts(result, [result])
        return result
    remove_tree(folder / RANKS)
    shared = folder / RANKS / SHARED_BY_RANKS
    keeper = Keeper(shared.resolve())  # the first rank's files wait there, and may hold a copy of a password
    try:
        results = {0: (yield from context.wait(context.start(spec, folder), stage, deadline))}
        while (waiting := _waiting(results)) and len(results) < _MOST_RANKS and not context.interrupted:
            results[waiting[0]] = yield from _run_later(
                context, spec, folder, waiting[0], list(results), stage, deadline
            )
    finally:
        remove_tree(shared)
        keeper.dismiss()
        if (folder / RANKS).exists() and not any((folder / RANKS).iterdir()):
            (folder / RANKS).rmdir()
    result = _together(results, folder)
    _weigh_other_contexts(result, list(results.values()))
    if context.interrupted and (waiting or any(each.get("reason") == INTERRUPTED for each in results.values())):
        result.update({"status": "failed", "reason": INTERRUPTED})
    elif waiting:
        add_doubt(result, "ranks_differ", f"more ranks send to each other than were run: try rank={waiting[0]}")
    result.pop("ranks_to_run", None)
    return write_result(folder, result)


def _waiting(results: dict[int, Result]) -> list[int]:
    """None once the verdict is known."""
    if any(result["status"] != "ok" for result in results.values()):
        return []
    last = results[0].get("world_size", 1) - 1
    wanted = {*results[0].get("ranks_to_run", [last])}
    wanted.update(rank for result in results.values() for rank in result.get("ranks_to_run", ()))
    return sorted(wanted - results.keys())


def _run_later(
    context: Context, spec: TrialSpec, first_folder: Path, rank: int, before: list[int], stage: str, deadline: float
) -> Steps[Result]:
    """The first rank may have prepared files for the others. It also left checkpoints, so those are a second try."""
    folder, stage = first_folder / RANKS / str(rank), f"{stage} rank {rank}"
    folder.mkdir(parents=True)
    if (first_folder / PLAN).exists():
        shutil.copyfile(first_folder / PLAN, folder / PLAN)
    options = replace(spec.options_as(ScriptOptions), rank=rank, ranks_before=before)
    result = yield from context.wait(context.start(replace(spec, options=options), folder), stage, deadline)
    if result["status"] == "failed" and spec.guards_files and not context.interrupted:
        options = replace(options, sees_first_ranks_files=True)
        result = yield from context.wait(context.start(replace(spec, options=options), folder), stage, deadline)
    add_inputs(first_folder / INPUTS, folder / INPUTS)
    return result


def _together(results: dict[int, Result], folder: Path) -> Result:
    if len(results) == 1:
        return results[0]
    judged = {rank: result for rank, result in results.items() if result["status"] in ("ok", "oom")}
    fullest = max(judged, key=lambda rank: (judged[rank]["status"] == "oom", judged[rank].get("peak_live_bytes", 0)))
    if fullest:
        _put_first(folder, fullest)
    whole = judged[fullest]
    whole["rank_peaks"] = {str(rank): result.get("peak_live_bytes", 0) for rank, result in judged.items()}
    whole["wall_s"] = round(sum(result.get("wall_s", 0) for result in results.values()), 3)
    whole["notes"] = list(dict.fromkeys([*results[0].get("notes", ()), *(whole.get("notes", ()) if fullest else ())]))
    if guesses := [guess for result in judged.values() for guess in result.get("guesses", ())]:
        whole["guesses"] = guesses
    if refused := [line for result in results.values() for line in result.get("refused_connections", ())]:
        whole["refused_connections"] = list(dict.fromkeys(refused))
    for rank, result in results.items():
        if rank not in judged:
            add_doubt(
                whole, "ranks_differ", f"rank {rank} ended as {result['status']}, and may hold more: {result['reason']}"
            )
        elif rank != fullest and whole["status"] == "ok":
            known = set(whole.get("doubt_codes", ()))
            for code, doubt in zip(result.get("doubt_codes", ()), result.get("doubts", ()), strict=True):
                if code not in known:
                    add_doubt(whole, cast(DoubtCode, code), f"on rank {rank}, {doubt}")
    return whole


def _weigh_other_contexts(whole: Result, ranks: list[Result]) -> None:
    """The first of `ranks` stands for the one on card 0."""
    if whole["status"] != "ok" or not (size_bytes := max(each.get("other_contexts_bytes", 0) for each in ranks)):
        return
    whole["other_contexts_bytes"], first = size_bytes, ranks[0]
    held_bytes = first.get("outside_allocator_bytes", 0) + first.get("peak_reserved_bytes", 0)
    spare_bytes = max(first["device_bytes"] - held_bytes, 0)
    text = (
        f"ranks use card 0 before they call torch.cuda.set_device, so their contexts take {format_bytes(size_bytes)} "
        f"there. That was not counted, and {format_bytes(spare_bytes)} is spare"
    )
    if size_bytes > spare_bytes:
        add_doubt(whole, "other_contexts", text)
    else:
        whole.setdefault("inexact", []).append(text)


def _put_first(folder: Path, rank: int) -> None:
    """The stage's own log and trace become that rank's."""
    (folder / RANKS / "0").mkdir()
    for source, target in ((folder, folder / RANKS / "0"), (folder / RANKS / str(rank), folder)):
        for name in _OF_A_RANK:
            if (source / name).exists():
                (source / name).rename(target / name)
