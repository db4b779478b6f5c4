"""Files as each format version wrote them. Never regenerate one: add a folder for a new version."""

import ast
import json
import shutil
from pathlib import Path

import pytest
from command_line import ROOT, alloclab

from alloclab.allocators.plan import Plan
from alloclab.devices.units import MIB
from alloclab.experiments.reports.build import build_report
from alloclab.traces.format import Trace

STORED = Path(__file__).parent / "stored"


def test_a_version_1_sweep_opens_whole(tmp_path):
    folder = shutil.copytree(STORED / "v1", tmp_path / "v1")
    trace = Trace.load(folder / "0/trace.zip")
    assert (trace.peak_live_bytes, trace.final_oom, trace.allocator) == (120 * MIB, 6, "rmm")
    assert Plan.load(folder / "1/plan.zip").size_bytes == 120 * MIB
    assert json.loads(alloclab(tmp_path, "explain --json v1/0").out)["verdict"] == "fragmentation"
    assert "allocator=planned" in build_report(folder)[0].read_text()


@pytest.mark.parametrize(
    ("folder", "allowed"),
    {"devices": [], "runtime": [], "allocators": ["devices"], "traces": ["allocators", "devices"]}.items(),
)
def test_imports_run_one_way(folder, allowed):
    nodes = [node for path in (ROOT / folder).glob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    reached = {node.module.partition(".")[0] for node in nodes if isinstance(node, ast.ImportFrom) and node.level == 2}
    assert sorted(reached) == allowed
