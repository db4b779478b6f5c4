"""On a host with several cards, an allocator serves the one that the program picks after installing it."""

import json
import subprocess
import sys
from pathlib import Path

from synthetic import trace_of

from alloclab.devices.units import MIB
from alloclab.traces.packing.planner import make_plan

HERE = Path(__file__).parents[1]
OURS = ("arena:set_device", "rmm:set_device", "planned:set_device", "remap:set_device", "remap:by_name")
TORCHS = ("caching:set_device", "caching:by_name")


def test_a_rank_gets_its_cap_its_statistics_and_its_trace_on_its_own_card(tmp_path):
    stub, plan = tmp_path / "four_cards.so", tmp_path / "plan.zip"
    subprocess.run(["c++", "-shared", "-fPIC", HERE / "native/four_cards.cpp", "-o", stub, "-ldl"], check=True)
    make_plan(trace_of([(0, 100 * MIB)])).save(plan)
    command = [sys.executable, HERE / "scripts/choose_a_card.py", stub, plan, *OURS, *TORCHS]
    done = subprocess.run(command, capture_output=True, text=True)
    ranks = {rank["case"]: rank for rank in map(json.loads, done.stdout.splitlines())}
    assert tuple(ranks) == OURS + TORCHS, done.stderr
    for case, rank in ranks.items():
        assert rank["cards"] == [2, 2], case
        assert (rank["live_bytes"], rank["allocations"], rank["traced_bytes"]) == (100 * MIB, 1, [100 * MIB]), case
        assert "out of memory" in rank["past_the_cap"], case
        assert rank["current"] == (2 if case.endswith("set_device") else 0), case
    for case in OURS:
        assert ranks[case]["touched"] == 1 << 2, case
        assert "first tensor was on cuda:2" in ranks[case]["on_another_card"], case
