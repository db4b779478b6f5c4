"""Files as each release wrote them. Never regenerate one: add a folder for a new version.

In them, HERE stands for the user's folder and PYTHON for their interpreter.
"""

import json
import shutil
import sys
from pathlib import Path

import pytest
from command_line import alloclab, environment

from alloclab.allocators.plan import Plan
from alloclab.devices.units import MIB
from alloclab.experiments.reports.build import build_report
from alloclab.traces.format import Trace
from alloclab.trials.records.spec import TrialSpec
from alloclab.trials.trial_process import TrialProcess
from tools.card_check.card_side import CardSide

STORED = Path(__file__).parents[1] / "stored"


def test_a_version_1_sweep_opens_whole(tmp_path):
    folder = shutil.copytree(STORED / "v1", tmp_path / "v1")
    trace = Trace.load(folder / "0/trace.zip")
    assert (trace.peak_live_bytes, trace.final_oom, trace.allocator) == (120 * MIB, 6, "rmm")
    assert Plan.load(folder / "1/plan.zip").size_bytes == 120 * MIB
    assert json.loads(alloclab(tmp_path, "explain --json v1/0").out)["verdict"] == "fragmentation"
    assert "allocator=planned" in build_report(folder)[0].read_text()


def test_a_sweep_whose_doubts_have_no_codes_keeps_them(tmp_path):
    page, table = (path.read_text() for path in build_report(shutil.copytree(STORED / "v1_script", tmp_path / "v1")))
    assert "fits, with doubts" in table
    assert "the job caught the error and went on" in page
    assert "28.67 GiB is missing" in page


@pytest.mark.parametrize(
    ("name", "least_live_bytes"),
    [
        ("specs/inference.json", 2800 * MIB),
        pytest.param("specs/transformers.json", 2400 * MIB, marks=pytest.mark.slow),
        ("specs/script.json", 300 * MIB),
        ("specs/snapshot.json", 120 * MIB),
        ("v1_script/0/spec.json", 208 * MIB),
    ],
)
def test_a_stored_spec_still_runs(tmp_path, monkeypatch, name, least_live_bytes):
    monkeypatch.setenv("XDG_CACHE_HOME", environment(tmp_path)["XDG_CACHE_HOME"])
    monkeypatch.setenv("TORCH_CUBLAS_WORKSPACE_CACHE", "1")  # the figures include workspaces that torch 2.16 frees
    shutil.copy(STORED / "v1/0/trace.zip", tmp_path)
    shutil.copy(STORED / name.partition("/")[0] / "job.py.txt", tmp_path / "job.py")
    text = (STORED / name).read_text().replace("HERE", str(tmp_path)).replace("PYTHON", sys.executable)
    result = TrialProcess(TrialSpec.from_json(json.loads(text)), tmp_path / "again").wait()
    assert result["status"] == "ok", result
    assert least_live_bytes <= result["peak_live_bytes"] < 1.1 * least_live_bytes


def test_a_spec_has_a_version_and_a_newer_one_is_refused():
    spec = TrialSpec.from_json(json.loads((STORED / "specs/snapshot.json").read_text()))
    stored = json.loads(json.dumps(spec.to_json()))
    assert (stored["format_version"], TrialSpec.from_json(stored)) == (1, spec)
    with pytest.raises(ValueError, match="newer alloclab"):
        TrialSpec.from_json(stored | {"format_version": 2})


def test_a_version_1_card_file_opens_whole():
    """Its figures are made up."""
    side = CardSide.load(STORED / "card.json")
    assert (side.device.capability, side.context_bytes) == ((8, 6), 371 * MIB)
    assert side.trials["arena-layerwise"].peak_live_bytes == 5120 * MIB
