"""workload=snapshot, on recordings made by PyTorch itself."""

import csv
import json
import subprocess
import sys

import pytest
from command_line import ROOT, alloclab, environment

from alloclab.devices.units import MIB


def snapshot_of(steps, segments):
    """Steps are an action, an address and a size, and segments an address and a size, all in MiB."""
    events = [{"action": action, "addr": (1 << 40) + at * MIB, "size": size * MIB} for action, at, size in steps]
    held = [{"address": (1 << 40) + at * MIB, "total_size": size * MIB, "blocks": []} for at, size in segments]
    return {"segments": held, "device_traces": [events]}


# Of two free blocks of 20 MiB it takes the lower. Taking the older would pin the segment of 40, and peak at 140.
OF_AN_OLDER_PYTORCH = snapshot_of(
    [
        *(("segment_alloc", 500, 40), ("alloc", 500, 40), ("free_completed", 500, 40)),
        *(("alloc", 500, 20), ("alloc", 520, 20), ("segment_alloc", 400, 20), ("alloc", 400, 20)),
        *(("free_completed", 520, 20), ("free_completed", 400, 20), ("alloc", 400, 20)),
        *(("free_completed", 500, 20), ("segment_free", 500, 40), ("segment_alloc", 200, 100), ("alloc", 200, 100)),
    ],
    [(200, 100), (400, 20)],
)


@pytest.mark.parametrize(
    "settings",
    [
        "",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("expandable_segments:True", "max_split_size_mb:64")),
    ],
)
def test_a_wrapped_recording_replays_to_pytorchs_own_figures_and_oom(tmp_path, trials, settings):
    program = [sys.executable, ROOT / "tests/scripts/record_until_oom.py", tmp_path / "oom.json"]
    env = environment(tmp_path, PYTORCH_CUDA_ALLOC_CONF=settings)
    truth = json.loads(subprocess.run(program, env=env, capture_output=True, check=True).stdout)
    (result,) = trials("workload=snapshot workload.path=oom.json")
    assert (result["status"], result["allocator"]) == ("oom", "expandable" if "expandable" in settings else "caching")
    assert result["oom"]["live_bytes"] == truth["live_bytes"]
    assert result["peak_reserved_bytes"] == pytest.approx(truth["peak_reserved_bytes"], rel=0.02)
    assert any("max_split_size_mb=64 is taken" in note for note in result["notes"]) == ("split" in settings)
    assert "doubts" not in result
    explained = json.loads(alloclab(tmp_path, "explain --json oom.json").out)
    assert explained["verdict"] == result["oom"]["verdict"]
    assert "record_until_oom.py" in explained["holders"][0]["line"]


@pytest.mark.slow
@pytest.mark.parametrize("settings", ["", "expandable_segments:True"])
def test_mid_run_recordings_that_often_empty_the_cache_replay_to_their_peaks(tmp_path, settings):
    def peaks(script, *arguments):
        program = [sys.executable, ROOT / "tests/scripts" / script, *arguments]
        env = environment(tmp_path, PYTORCH_CUDA_ALLOC_CONF=settings)
        return json.loads(subprocess.run(program, env=env, capture_output=True, check=True).stdout)

    recorded = peaks("record_rounds.py", tmp_path, "8")
    if not settings:
        (tmp_path / "older.json").write_text(json.dumps(OF_AN_OLDER_PYTORCH))
        recorded[str(tmp_path / "older.json")] = 120 * MIB
    assert peaks("replay_as_recorded.py", *recorded) == recorded


def test_a_replay_that_differs_from_its_recording_says_so(tmp_path, trials):
    # No allocator of today takes 100 MiB for a request of 60.
    odd = snapshot_of([("segment_alloc", 0, 100), ("alloc", 0, 60)], [(0, 100)])
    (tmp_path / "odd.json").write_text(json.dumps(odd))
    (result,) = trials("workload=snapshot workload.path=odd.json budget=80MiB")
    assert result["status"] == "ok"
    assert any("is 60 MiB and the recording's is 100 MiB: 40.0% less" in note for note in result["notes"])
    (doubt,) = result["doubts"]
    assert "40 MiB less than the recorded job" in doubt


def test_budgets_verdicts_and_saved_plans(trials, small_log):
    job = f"-m workload=snapshot workload.path={small_log}"
    small, tight, enough = trials(f"{job} budget=100MiB,120MiB,140MiB")
    assert [result["oom"]["verdict"] for result in (small, tight)] == ["budget", "fragmentation"]
    assert tight["oom"]["uncapped"] == {"peak_live_bytes": 120 * MIB, "perfect_allocator_finishes": True}
    assert (enough["status"], enough["allocator"], enough["min_budget_bytes"]) == ("ok", "rmm", 140 * MIB)

    planned = [trials(f"{job} allocator=planned budget=120MiB")[0] for _ in range(2)]
    planned += trials(f"{job} allocator=planned allocator.plan={planned[0]['folder']}/plan.zip")
    assert [(result["plan_source"], result["need"]) for result in planned] == [("trace", 1), ("cache", 1), ("file", 1)]


def test_real_snapshots(trials, snapshots):
    with (snapshots / "INDEX.tsv").open() as file:
        index = list(csv.DictReader(file, delimiter="\t"))
    paths = "workload.path=" + ",".join(str(snapshots / row["file"]) for row in index)
    recorded, rmm, arena, planned = (
        trials(f"-m workload=snapshot allocator={name}", paths) for name in ("caching", "rmm", "arena", "planned")
    )
    for row, result, plan in zip(index, recorded, planned, strict=True):
        live, tolerance = int(row["peak_live_bytes"]), 0 if row["starts_empty"] == "yes" else 0.02
        assert result["peak_live_bytes"] == live
        assert result["peak_reserved_bytes"] == pytest.approx(int(row["recorded_peak_reserved_bytes"]), rel=tolerance)
        assert plan["min_budget_bytes"] <= max(1.002 * live, live + 2 * MIB)
    total = lambda results: sum(result["need"] for result in results)  # noqa: E731
    assert total(arena) < min(total(rmm), total(recorded))
