"""Runs a trial that believes it has a real card, over the virtual GPU: FOLDER ALLOCATOR SCRIPT [LIBRARY]."""

import ctypes
import os
import sys
from dataclasses import replace
from pathlib import Path

from alloclab.devices.device import REAL_CONTEXT_ALLOWANCE_BYTES
from alloclab.devices.presets import preset, virtual_card
from alloclab.devices.virtual import VirtualGPU
from alloclab.experiments.spec import AllocatorSpec, TrialSpec
from alloclab.experiments.trial import run_trial

folder, name, script, *libraries = sys.argv[1:]
for library in libraries:
    ctypes.CDLL(None).dlopen(library.encode(), os.RTLD_GLOBAL | os.RTLD_LAZY)
VirtualGPU(card := virtual_card("rtx3090"))
if uses_cupy := "cupy" in Path(script).read_text():
    import cupy

    # CuPy's classes are real; only its two questions to the driver are answered here.
    cupy.cuda.runtime.getDevice = lambda: 0
    cupy.cuda.get_current_stream = lambda: cupy.cuda.Stream.null
options = {"path": script, "args": [], "cwd": folder, "cupy": uses_cupy}
allocator = AllocatorSpec(name, preset("allocator", name)["backend"], {})
device = replace(card, kind="cuda", context_bytes=REAL_CONTEXT_ALLOWANCE_BYTES)
run_trial(TrialSpec(device, allocator, 4 << 30, "script", options), Path(folder))
os._exit(0)
