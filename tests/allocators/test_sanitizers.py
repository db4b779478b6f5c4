import platform
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_native_allocators_are_clean(sanitizer, tmp_path):
    native, program = ROOT / "allocators/native", tmp_path / "stress"
    flags = ["-std=c++17", "-O1", "-g", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-rdynamic", "-pthread"]
    flags.append("-Wl,-soname,libcuda.so.1")  # the program is its own driver
    sources = [ROOT / "tests/native/stress.cpp", ROOT / "tests/native/stub_driver.cpp", *native.glob("*.cpp")]
    subprocess.run(["c++", *flags, f"-I{native}", *sources, "-o", program, "-ldl"], check=True)
    # The sanitizers' memory layouts clash with the address randomisation of recent kernels.
    done = subprocess.run(["setarch", platform.machine(), "-R", program], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout, done.stderr) == (0, "arena ok\nrmm ok\nplanned ok\nremap ok\n", "")
