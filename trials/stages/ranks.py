"""One run of a job. Under `rank=auto` its ranks run in turn, and their runs are put together."""

from __future__ import annotations

import shutil
from dataclasses import replace
from pathlib import Path

from ...devices.device import GROWTH_BYTES, MOST_VIRTUAL_BYTES
from ..conclusion import status_of
from ..conclusion.ranks import beside_others, crowded_out, fullest_of, held_by_others, together
from ..findings.unseen import RanksLeft
from ..records.files import INPUTS, LOG, PLAN, PROGRESS, RANKS, SHARED_BY_RANKS, SPEC, TRACE, write_json
from ..rehearsal.inputs import add_inputs
from ..rehearsal.keeper import Keeper
from ..rehearsal.layer import remove_tree
from ..run import STOPPED_BY_USER, How, Purpose, Run
from .context import Context, Steps

_MOST_RANKS = 16
_OF_A_RANK = (LOG, PROGRESS, TRACE)


def run_ranks(context: Context, purpose: Purpose, deadline: float = 0) -> Steps[Run]:
    spec, folder = context.spec, context.folder
    if not (spec.job and spec.job.every_rank):
        ranks = {0: (yield from context.run(purpose, deadline))}
        return context.keep(together((yield from _beside_each_other(context, ranks, purpose, deadline))))
    remove_tree(folder / RANKS)
    shared = folder / RANKS / SHARED_BY_RANKS
    keeper = Keeper(shared.resolve())  # the first rank's files wait there, and may hold a copy of a password
    try:
        ranks = {0: (yield from context.run(purpose, deadline))}
        while (waiting := _waiting(ranks)) and len(ranks) < _MOST_RANKS and not context.interrupted:
            context.log(f"rank {waiting[0]} may differ from those that ran")
            ranks[waiting[0]] = yield from _run_later(context, waiting[0], list(ranks), purpose, deadline)
        ranks = yield from _beside_each_other(context, ranks, purpose, deadline)
    finally:
        remove_tree(shared)
        keeper.dismiss()
        if (folder / RANKS).exists() and not any((folder / RANKS).iterdir()):
            (folder / RANKS).rmdir()
    if fullest := fullest_of(ranks):
        _put_first(folder, fullest)
    whole = together(ranks)
    if context.interrupted and (waiting or any(run.ending.how is How.INTERRUPTED for run in ranks.values())):
        whole = replace(whole, ending=STOPPED_BY_USER)
    elif waiting:
        whole = whole.with_findings(RanksLeft(waiting[0]))
    return context.keep(whole)


def _beside_each_other(
    context: Context, ranks: dict[int, Run], purpose: Purpose, deadline: float
) -> Steps[dict[int, Run]]:
    """A rank whose card the others also use runs again, on what they leave of it."""
    spec, again = context.spec, dict(ranks)
    if spec.device.total_bytes == MOST_VIRTUAL_BYTES:
        return ranks
    for rank, size_bytes in held_by_others(ranks).items():
        context.log(f"other ranks hold {size_bytes} bytes of the card of rank {rank}")
        device = replace(spec.device, others_bytes=size_bytes)
        if device.available_bytes < ranks[rank].figures["outside_allocator_bytes"] + 2 * GROWTH_BYTES:
            again[rank] = crowded_out(ranks[rank], size_bytes)
            break
        # A job that writes its files directly has done so once already.
        shared = context.of(replace(spec, device=device, measured=spec.measured and spec.guards_files))
        if rank:
            run = yield from _run_later(shared, rank, list(ranks)[: list(ranks).index(rank)], purpose, deadline)
        else:
            run = yield from shared.run(purpose, deadline)
            write_json(context.folder / SPEC, spec.to_json())
        again[rank] = beside_others(run, size_bytes)
        if status_of(run) != "ok":
            break
    return again


def _waiting(ranks: dict[int, Run]) -> list[int]:
    """None once one of them does not fit, or has no answer."""
    if any(status_of(run) != "ok" for run in ranks.values()):
        return []
    wanted = {rank for run in ranks.values() for rank in run.ranks_to_run or ()}
    if ranks[0].ranks_to_run is None:
        wanted.add(ranks[0].figures.get("world_size", 1) - 1)
    return sorted(wanted - ranks.keys())


def _run_later(context: Context, rank: int, before: list[int], purpose: Purpose, deadline: float) -> Steps[Run]:
    """The first rank may have prepared files for the others. It also left checkpoints, so those are a second try."""
    folder = context.folder / RANKS / str(rank)
    folder.mkdir(parents=True, exist_ok=True)
    if (context.folder / PLAN).exists():
        shutil.copyfile(context.folder / PLAN, folder / PLAN)
    spec = context.spec.with_job(rank=rank, ranks_before=before)
    run = yield from context.of(spec, folder).run(purpose, deadline)
    if status_of(run) == "failed" and spec.guards_files and not context.interrupted:
        context.log(f"rank {rank} failed, and is tried again with the files that the first rank wrote")
        run = yield from context.of(spec.with_job(sees_first_ranks_files=True), folder).run(purpose, deadline)
    add_inputs(context.folder / INPUTS, folder / INPUTS)
    return run


def _put_first(folder: Path, rank: int) -> None:
    """The run's own log and trace become that rank's."""
    (folder / RANKS / "0").mkdir()
    for source, target in ((folder, folder / RANKS / "0"), (folder / RANKS / str(rank), folder)):
        for name in _OF_A_RANK:
            if (source / name).exists():
                (source / name).rename(target / name)
