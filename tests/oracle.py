"""Builds RMM's own pool against the virtual GPU. `make test` fetches its headers."""

import ctypes
import subprocess
from ctypes import c_size_t
from dataclasses import dataclass
from pathlib import Path

from alloclab.allocators import Functions
from alloclab.allocators.rmm_pool import RmmPool

WHEELS = Path(__file__).resolve().parent.parent / ".venv" / "oracle"
SOURCE = Path(__file__).parent / "native" / "rmm_oracle.cpp"


def build() -> Path:
    target = WHEELS / "rmm_oracle.so"
    if not WHEELS.is_dir():
        raise FileNotFoundError("RMM's headers are missing: run `make .venv/oracle`")
    if target.exists() and target.stat().st_mtime > SOURCE.stat().st_mtime:
        return target
    includes = ["librmm/include", "librmm/include/rapids", "rapids_logger/include", "nvidia/cu13/include"]
    libraries = [WHEELS / "librmm/lib64/librmm.so", WHEELS / "rapids_logger/lib64/librapids_logger.so"]
    libraries.append(WHEELS / "nvidia/cu13/lib/libcudart.so.13")  # for error names; the virtual GPU comes first
    command = ["c++", "-std=c++17", "-O3", "-DNDEBUG", "-shared", "-fPIC", "-w", SOURCE, "-o", target, *libraries]
    command += [
        "-DLIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE",
        "-DRMM_LOG_ACTIVE_LEVEL=RAPIDS_LOGGER_LOG_LEVEL_OFF",
    ]
    command += [f"-I{WHEELS / folder}" for folder in includes]
    command += ["-Wl,--disable-new-dtags", *(f"-Wl,-rpath,{library.parent}" for library in libraries)]
    subprocess.run(command, check=True)
    return target


@dataclass
class RealPool(RmmPool):
    """Our wrapper over that pool, as it is over the real plug-in on a card."""

    def open_pool(self, cap_bytes):
        self.library = ctypes.CDLL(str(build()))
        self.library.oracle_pool_size.restype = c_size_t
        self.library.oracle_open(c_size_t(int(cap_bytes * self.initial_fraction) // 256 * 256), c_size_t(cap_bytes))
        return Functions(self.library.allocate, self.library.deallocate)

    def close_pool(self):
        self.library.oracle_close()

    def reserved_bytes(self):
        return self.library.oracle_pool_size()
