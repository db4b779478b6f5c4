"""Seconds that protecting a script's files adds, in a folder of 100,000 files: python benchmarks/rehearsal.py"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from scale import sized
from tables import show

from alloclab.trials.rehearsal.rehearsal import Rehearsal

FILES = sized(100_000, tiny=100)
REPEATS = sized(5, tiny=1)
JOBS = {
    "nothing": "pass",
    "import torch and transformers": "import torch; from transformers import GPT2LMHeadModel",
    "write a file, list the folder": "import os; open('log.txt', 'w').write('x'); os.listdir()",
}


def run_s(code: str, work: Path, *, protected: bool) -> float:
    command = [sys.executable, "-c", code]
    start = time.perf_counter()
    if protected:
        rehearsal = Rehearsal(work.parent / "stage", work, guards_files=True, guards_network=True)
        subprocess.run(command, cwd=work, env=rehearsal.environment(os.environ), check=True)
        rehearsal.finish(keeps_changes=True)
    else:
        subprocess.run(command, cwd=work, check=True)
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder, "work")
        work.mkdir()
        for number in range(FILES):
            (work / f"{number}.jpg").touch()
        rows = []
        for name, code in JOBS.items():
            pairs = [(run_s(code, work, protected=False), run_s(code, work, protected=True)) for _ in range(REPEATS)]
            rows.append([name, *(f"{statistics.median(times):.2f}" for times in zip(*pairs, strict=True))])
    show(f"Seconds, the median of {REPEATS}", ["job", "plain", "protected"], rows)


if __name__ == "__main__":
    main()
