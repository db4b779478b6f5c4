"""Each benchmark runs to its end at a tiny size. Its figures are not looked at."""

import subprocess
import sys

import pytest
from command_line import ROOT, environment

HELPERS = ("scale.py", "tables.py")


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.name for path in ROOT.glob("benchmarks/*.py") if path.name not in HELPERS))
def test_it_runs(tmp_path, name):
    variables = environment(tmp_path, ALLOCLAB_TINY="1")
    command = [sys.executable, ROOT / "benchmarks" / name]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "| ---" in done.stdout
    assert not [status for status in ("failed", "unsupported", "timeout") if f"| {status}" in done.stdout.lower()]
