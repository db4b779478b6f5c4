"""One run from those of a job's ranks. The fullest rank stands for all, and the others add their doubts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...devices.units import format_bytes
from ...traces.oom_record import OomRecord
from ..findings.base import Finding
from ..findings.outside import OtherContexts, ProcessesTogether
from ..findings.unseen import RankEnded
from ..records.result import Figures, figures_of
from ..run import Ending, How, Run
from .one_run import is_decided, status_of


def fullest_of(ranks: dict[int, Run]) -> int:
    def fullness(rank: int) -> tuple[bool, bool, int]:
        run = ranks[rank]
        return is_decided(run), status_of(run) == "oom", run.figures.get("peak_live_bytes", 0)

    return max(ranks, key=fullness)


def together(ranks: dict[int, Run]) -> Run:
    """`ranks` begins with the one that stands for card 0."""
    runs, fullest = list(ranks.values()), fullest_of(ranks)
    whole = ranks[fullest]
    if len(ranks) > 1:
        decided = {rank: run for rank, run in ranks.items() if is_decided(run)}
        figures = Figures(
            rank_peaks={str(rank): run.figures.get("peak_live_bytes", 0) for rank, run in decided.items()},
            wall_s=round(sum(run.figures.get("wall_s", 0) for run in runs), 3),
        )
        figures.update(_speed_of(runs))
        if sharers := runs[0].figures.get("machine_ranks"):  # each counted a machine of ranks like itself
            first, *others = (run.figures.get("host_bytes", 0) for run in runs)
            figures["host_bytes"] = (first + (sharers - 1) * max(others)) // sharers
        if others_bytes := runs[0].figures.get("other_contexts_bytes"):
            figures["other_contexts_bytes"] = others_bytes
        if refused := [line for run in runs for line in run.figures.get("refused_connections", ())]:
            figures["refused_connections"] = list(dict.fromkeys(refused))
        notes = [each for each in runs[0].findings if each.weigh(status_of(runs[0])) == "note"]
        whole = replace(
            whole.with_figures(figures),
            findings=(*notes, *whole.findings, *_doubts_of_others(ranks, fullest), *_on_spare_cards(runs)),
            guesses=tuple(guess for run in decided.values() for guess in run.guesses),
        )
    return whole


def _speed_of(runs: list[Run]) -> Figures:
    """The slowest rank sets the pace. Only a pipeline's first stage gets the samples themselves."""
    slowest = max(runs, key=lambda run: run.figures.get("est_step_s", 0)).figures
    times = {key: slowest.get(key) for key in ("est_step_s", "est_host_wait_s", "est_communication_s", "est_total_s")}
    return figures_of(times | {key: runs[0].figures.get(key) for key in ("samples_per_step", "sample_shape")})


def _doubts_of_others(ranks: dict[int, Run], fullest: int) -> Iterator[Finding]:
    known = {each.code for each in ranks[fullest].findings if each.weigh("ok") == "doubt"}
    for rank, run in ranks.items():
        if not is_decided(run):
            known.add(RankEnded.code)
            yield RankEnded(rank, status_of(run), run.ending.reason)
        elif status_of(ranks[fullest]) == "ok":
            new = [each for each in run.findings if each.weigh("ok") == "doubt" and each.code not in known]
            known.update(each.code for each in new)
            yield from (replace(each, on_rank=rank) for each in new)


def _on_spare_cards(runs: list[Run]) -> Iterator[Finding]:
    """A card that is no rank's own, and that the first and the last both use, is taken to be used by all."""
    first, last = runs[0].figures, runs[-1].figures
    sharers = first.get("machine_ranks", first.get("world_size", 1))
    for card, peak_bytes in first.get("card_peaks", {}).items():
        size_bytes = sharers * (peak_bytes + first["outside_allocator_bytes"])
        if int(card) >= sharers and card in last.get("card_peaks", ()) and size_bytes > first["device_bytes"]:
            yield ProcessesTogether(size_bytes)


def held_by_others(ranks: dict[int, Run]) -> dict[int, int]:
    """What other ranks hold of each rank's card. The first stands for whichever card that is, unless ranks use all."""
    size_bytes = max(run.figures.get("other_contexts_bytes", 0) for run in ranks.values())
    if not size_bytes or any(status_of(run) != "ok" for run in ranks.values()):
        return {}
    first = next(iter(ranks.values())).figures
    is_everywhere = len(first.get("card_peaks", ())) >= first.get("machine_ranks", first.get("world_size", 2))
    return dict.fromkeys(list(ranks)[: None if is_everywhere else 1], size_bytes)


def beside_others(run: Run, size_bytes: int) -> Run:
    """For a run on a card of which they held that much."""
    return run.with_figures({"other_contexts_bytes": size_bytes}).with_findings(OtherContexts(size_bytes))


def crowded_out(run: Run, size_bytes: int) -> Run:
    """For a card that they fill by themselves."""
    cause = f"the other ranks of a machine alone put {format_bytes(size_bytes)} on one card"
    ending = Ending(How.OUT_OF_MEMORY, cause, OomRecord(verdict="others", cause=cause, others_bytes=size_bytes))
    return beside_others(replace(run, ending=ending), size_bytes)
