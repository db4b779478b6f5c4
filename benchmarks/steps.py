"""The CPU time of a warm training step in a trial, against the same step in bare PyTorch on the virtual GPU."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from scale import sized
from tables import show

from alloclab.experiments.api import run

TARGET = 4
BARE = """
import runpy, sys
from alloclab.devices.presets import virtual_card
from alloclab.devices.virtual import VirtualGPU
gpu = VirtualGPU(virtual_card("a100_80gb"))
runpy.run_path("job.py")
"""
JOB = """
import statistics, sys, time, torch
from transformers import LlamaConfig, LlamaForCausalLM

layers, steps = map(int, sys.argv[1:])
config = LlamaConfig(hidden_size=576, intermediate_size=1536, num_attention_heads=9, num_hidden_layers=layers)
with torch.device("cuda"):
    model = LlamaForCausalLM(config).bfloat16()
optimizer = torch.optim.AdamW(model.parameters())
ids, ends = torch.randint(32000, (4, 512)).cuda(), []
for _ in range(steps):  # loops this short are followed, and never leap
    for _ in range(steps):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.process_time())
warm = ends[len(ends) // 4 :]
print("a step:", (warm[-1] - warm[0]) / (len(warm) - 1))
"""


def step_s(output: str) -> float:
    return float(output.rpartition("a step:")[2].split()[0])


def main() -> None:
    arguments = sized(["30", "6"], tiny=["1", "2"])
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("job.py").write_text(JOB)
        bare_s = step_s(subprocess.check_output([sys.executable, "-c", BARE, *arguments], text=True))
        (result,) = run("device=a100_80gb", "--", "python", "job.py", *arguments)
        trial_s = step_s(Path(result["folder"], "trial.log").read_text())
    row = [f"{1000 * bare_s:.0f} ms", f"{1000 * trial_s:.0f} ms", f"{trial_s / bare_s:.1f}", str(TARGET)]
    show("A warm step, in CPU time", ["bare", "in a trial", "ratio", "target"], [row])


if __name__ == "__main__":
    main()
