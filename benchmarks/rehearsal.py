"""Seconds that protecting a script's files adds, in a folder of 100,000 files: python benchmarks/rehearsal.py"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from alloclab.trials.rehearsal import Rehearsal, restore_kept_files

FILES = 100_000
REPEATS = 5
JOBS = {
    "nothing": "pass",
    "import torch and transformers": "import torch; from transformers import GPT2LMHeadModel",
    "write a file, list the folder": "import os; open('log.txt', 'w').write('x'); os.listdir()",
}


def run_s(code: str, work: Path, *, protected: bool) -> float:
    command = [sys.executable, "-c", code]
    start = time.perf_counter()
    if protected:
        restore_kept_files(work)
        rehearsal = Rehearsal(work.parent / "stage", work, lands=True)
        subprocess.run(command, cwd=work, env=rehearsal.environment(os.environ), check=True)
        rehearsal.finish()
    else:
        subprocess.run(command, cwd=work, check=True)
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder, "work")
        work.mkdir()
        for number in range(FILES):
            (work / f"{number}.jpg").touch()
        for name, code in JOBS.items():
            pairs = [(run_s(code, work, protected=False), run_s(code, work, protected=True)) for _ in range(REPEATS)]
            plain_s, protected_s = map(statistics.median, zip(*pairs, strict=True))
            print(f"{name}: {plain_s:.2f} s, protected {protected_s:.2f} s")


if __name__ == "__main__":
    main()
