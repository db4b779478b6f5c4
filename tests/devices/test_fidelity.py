"""Rows of benchmarks/fidelity.py: the virtual GPU against figures that others measured on real cards."""

import importlib

import pytest
from command_line import ROOT, environment


@pytest.mark.parametrize(
    "program", ["qwen3.py", *(pytest.param(each, marks=pytest.mark.slow) for each in ("gpt2.py 7", "llama_fsdp.py"))]
)
def test_a_published_figure_is_met_within_1_percent(tmp_path, monkeypatch, program):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setenv("XDG_CACHE_HOME", environment(tmp_path)["XDG_CACHE_HOME"])
    monkeypatch.chdir(tmp_path)
    fidelity = importlib.import_module("fidelity")
    (row,) = [row for row in fidelity.published_rows() if row["program"] == program]
    result = fidelity.run_row(row, tmp_path / "trial")
    assert fidelity.figures_gib(result)[-1] == pytest.approx(float(row["published"]), rel=0.01)
    assert "doubts" not in result
