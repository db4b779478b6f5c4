"""`alloclab exec` on the mock card: a stub driver lists it, and the virtual GPU is under the job."""

import os
import shutil
import subprocess
import sys

from command_line import ROOT

from alloclab.devices.libraries import library_path

MOCK = ROOT / "tests/scripts/mock_card"
EXEC = [sys.executable, "-P", "-c", "from alloclab.experiments.cli import main; main()", "exec"]


def build(folder):
    """Returns the environment. It has a stand-in for RMM, over our model of its pool."""
    shutil.copytree(MOCK / "rmm", folder / "rmm")
    shutil.copy(MOCK / "for_exec/sitecustomize.py", folder)
    (folder / "rmm/librmm").mkdir()
    for output, *inputs in (
        ("libcuda.so.1", MOCK / "driver.cpp", "-ldl"),
        ("rmm/librmm/_torch_allocator.so", MOCK / "rmm/plugin.cpp", library_path("allocators")),
    ):
        subprocess.run(["c++", "-std=c++17", "-shared", "-fPIC", "-o", folder / output, *inputs], check=True)
    (folder / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
    kept = {key: value for key, value in os.environ.items() if key != "CUDA_VISIBLE_DEVICES"}
    return kept | {
        "STUB_DRIVER": "13000 0; RTX3090 8 6 82 24135 0",
        "LD_LIBRARY_PATH": str(folder),
        "PYTHONPATH": str(folder),
        "XDG_CACHE_HOME": str(folder / "cache"),
        "TORCH_CPP_LOG_LEVEL": "ERROR",
    }
