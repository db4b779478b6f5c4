"""What `alloclab exec` adds to the time until a job has its first tensor. The card is the tests' mock of one."""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from scale import sized
from tables import show

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
import mock_exec

JOB = [sys.executable, "-c", "import os, torch; torch.empty(1, device='cuda'); os._exit(0)"]
COMMANDS = {"alone": JOB} | {name: [*mock_exec.EXEC, f"allocator={name}", "--", *JOB] for name in ("remap", "arena")}


def main() -> None:
    times: dict[str, list[float]] = {name: [] for name in COMMANDS}
    with tempfile.TemporaryDirectory() as folder:
        environment = mock_exec.build(Path(folder))
        for _ in range(sized(9, tiny=1)):
            for name, command in COMMANDS.items():
                start = time.perf_counter()
                subprocess.run(command, env=environment, check=True)
                times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(each) for name, each in times.items()}
    rows = [[name, f"{seconds:.2f}", f"{seconds - medians['alone']:.2f}"] for name, seconds in medians.items()]
    show("Seconds until the first tensor, median", ["job", "in all", "added"], rows)


if __name__ == "__main__":
    main()
