"""Runs each job that its input names to its end, in bare PyTorch on the virtual GPU, and says whether it fitted."""

import os
import runpy
import sys
from dataclasses import replace

from alloclab.devices.presets import virtual_card
from alloclab.devices.virtual import VirtualGPU

gpu = VirtualGPU(replace(virtual_card("rtx3060"), total_bytes=int(sys.argv[1]) << 20))

import numpy  # noqa: E402, F401
import torch  # noqa: E402
import tqdm  # noqa: E402, F401

for line in sys.stdin:
    folder, os.environ["RANK"] = line.split()
    if not (child := os.fork()):
        sys.path.insert(0, folder)
        os.dup2(os.open(f"{folder}/full.log", os.O_WRONLY | os.O_CREAT), 2)
        try:
            runpy.run_path(f"{folder}/job.py", run_name="__main__")
        except torch.OutOfMemoryError:
            os._exit(3)
        os._exit(0)
    print({0: "ok", 3: "oom"}.get(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), "failed"), flush=True)
