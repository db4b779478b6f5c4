"""On a host with several cards, an allocator serves each one that the program picks after installing it."""

import json
import subprocess
import sys
from pathlib import Path

from synthetic import trace_of

from alloclab.devices.units import MIB
from alloclab.traces.packing.planner import make_plan

HERE = Path(__file__).parents[1]
OURS = ("arena:set_device", "rmm:set_device", "planned:set_device", "remap:set_device", "remap:by_name")
TORCHS = ("caching:set_device", "caching:by_name", "expandable:by_name")


def test_each_card_has_its_own_cap_statistics_and_trace(tmp_path):
    plan = tmp_path / "plan.zip"
    make_plan(trace_of([(0, 100 * MIB)])).save(plan)
    command = [sys.executable, HERE / "scripts/choose_a_card.py", plan, *OURS, *TORCHS]
    done = subprocess.run(command, capture_output=True, text=True)
    ranks = {rank["case"]: rank for rank in map(json.loads, done.stdout.splitlines())}
    assert tuple(ranks) == OURS + TORCHS, done.stderr
    for case, rank in ranks.items():
        assert rank["cards"] == [2, 2], case
        assert (rank["live_bytes"], rank["allocations"]) == (100 * MIB, 1), case
        assert rank["traced_mib"] == [[100, 1300], [60, 1300]], case
        assert rank["live_mib"] == rank["torchs_mib"] == [0, 1300, 100, 0] and rank["in_snapshot"] == [1, 2], case
        assert all("out of memory" in error for error in rank["past_the_cap"]), case
        assert rank["current"] == (2 if case.endswith("set_device") else 0), case
    for case in OURS:
        assert ranks[case]["touched"] == [2], case
