"""A trial's estimate of host RAM, against the resident size of the same jobs run for real on the CPU.

Each job keeps little on its device, so that a run on the CPU holds what the host of a card would.
"""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil
from scale import TINY
from tables import show

from alloclab.devices.units import format_bytes
from alloclab.experiments.api import run

TOLERANCE = 0.1
START = """
import copy, time, torch
device = "cuda" if torch.cuda.is_available() else "cpu"
net = torch.nn.Linear(1024, 1024).to(device)
"""
JOBS = {
    "A model that is built on the host, and a copy of it": """
model = torch.nn.Sequential(*[torch.nn.Linear(4096, 4096) for _ in range(16)])
average = copy.deepcopy(model)
""",
    "Outputs that are collected on the host": """
with torch.no_grad():
    outputs = [net.weight.to("cpu", copy=True) for _ in range(500)]
""",
    "A dataset in RAM, and a loader with two workers": """
pictures = torch.rand(2000, 3, 224, 224)
for batch in torch.utils.data.DataLoader(pictures, 64, num_workers=2):
    net(batch[:, 0, 0, 0].repeat(64)[:1024].to(device))
    time.sleep(0.05)
""",
}


def resident_bytes() -> int:
    """The peak over all the job's processes. Pages that they share count once."""
    job, peak_bytes = psutil.Popen([sys.executable, "job.py"]), 0
    while job.poll() is None:
        with contextlib.suppress(psutil.Error):
            own, *workers = (each.memory_full_info() for each in (job, *job.children()))
            peak_bytes = max(peak_bytes, own.rss + sum(each.uss for each in workers))
        time.sleep(0.02)
    assert job.returncode == 0
    return peak_bytes


def main() -> None:
    rows, errors = [], []
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name, program in list(JOBS.items())[: 1 if TINY else None]:
            Path("job.py").write_text(f"{START}{program}time.sleep(1)\n")
            (result,) = run("device=a100_80gb", "--", "python", "job.py")
            real_bytes, estimate_bytes = resident_bytes(), result["host_bytes"]
            errors.append(estimate_bytes / real_bytes - 1)
            rows.append([name, format_bytes(real_bytes), format_bytes(estimate_bytes), f"{errors[-1]:+.0%}"])
    show("Host RAM", ["Job", "Resident in a real run", "Estimate", "Difference"], rows)
    if max(map(abs, errors)) > TOLERANCE:
        sys.exit(f"An estimate is off by more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
