"""allocator=remap through the command line."""

import csv

import pytest
from command_line import THE_OOM

from alloclab.devices.units import MIB


def test_a_replay_takes_no_more_of_a_larger_budget(trials, small_log):
    job = f"-m workload=snapshot workload.path={small_log} allocator=remap"
    short, tight, roomy = trials(f"{job} budget=118MiB,120MiB,1GiB")
    assert (short["oom"]["verdict"], tight["status"], tight["need"]) == ("budget", "ok", 1)
    assert [(each["peak_reserved_bytes"], each["page_moves"]) for each in (tight, roomy)] == [(120 * MIB, 0)] * 2


def test_real_snapshots_need_little_more_than_live_and_no_more_than_under_expandable(trials, snapshots):
    with (snapshots / "INDEX.tsv").open() as file:
        paths = ",".join(str(snapshots / row["file"]) for row in csv.DictReader(file, delimiter="\t"))
    ours, theirs = (
        trials(f"-m workload=snapshot allocator={name}", f"workload.path={paths}") for name in ("remap", "expandable")
    )
    for remap, expandable in zip(ours, theirs, strict=True):
        live = remap["peak_live_bytes"]
        assert live <= remap["min_budget_bytes"] <= max(1.005 * live, live + 6 * MIB)
        assert remap["min_budget_bytes"] <= expandable["min_budget_bytes"]


@pytest.mark.slow
def test_it_finishes_the_64k_job_that_leaves_one_percent_to_waste(trials):
    (result,) = trials(f"{THE_OOM} device=rtx3090 runtime.chunk_rope=true allocator=remap")
    assert result["status"] == "ok"
    assert result["peak_live_bytes"] > 0.985 * result["cap_bytes"]
    assert result["page_moves"] == 0
