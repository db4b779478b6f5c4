"""Makes the environment of `make gpu-check` and prints its Python. It runs before anything is installed.

It has neither Hydra nor MLflow. With --host it takes torch, transformers and CuPy from the Python that runs this, and
changes nothing there. Otherwise it shares no package with the host.
"""

from __future__ import annotations

import argparse
import ctypes
import importlib.util
import os
import runpy
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[2]
_NOT_NEEDED = ("bokeh", "hydra-core", "mlflow", "omegaconf")
_CUDA_12_INDEX = "https://download.pytorch.org/whl/cu126"
_BUILD_TOOLS = ("cmake", "ninja")  # the build asks for them where the host has none
_FOR_TESTS = ("pytest", "hypothesis")
# What a host with torch and transformers may lack. The second group is taken without its large dependencies.
_SMALL = ("chardet", "psutil", "pydantic", "rich", *_FOR_TESTS)
_ALONE = ("omnimalloc>=1.0,<1.1", "rmm-cu{cuda}>=26.10", "librmm-cu{cuda}>=26.10", "rapids-logger")


def drivers_cuda() -> int:
    """The major version of the newest CUDA that both the driver and PyTorch have."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        sys.exit("make gpu-check needs a CUDA GPU, and no driver was found")
    version = ctypes.c_int()
    if error := driver.cuInit(0) or driver.cuDriverGetVersion(ctypes.byref(version)):
        sys.exit(f"make gpu-check needs a CUDA GPU, and the driver failed with CUDA error {error}: check nvidia-smi")
    if version.value < 12000:
        sys.exit("make gpu-check needs driver 525 or later")
    return min(version.value // 1000, 13)


def _hosts_cuda() -> int:
    """The major version of the CUDA that its torch was built for."""
    torch = importlib.util.find_spec("torch")
    cuda = torch and torch.origin and runpy.run_path(str(Path(torch.origin).with_name("version.py")))["cuda"]
    if not cuda:
        sys.exit(f"{sys.executable} has no CUDA build of torch: give PYTHON=, or leave HOST=1 out")
    return int(cuda.partition(".")[0])


def pip_commands(cuda: int, wheels: Path | None, *, download: bool) -> list[list[str]]:
    """Arguments of pip that install from the index or from `wheels`, or that fill `wheels`."""
    project = tomllib.loads((_ROOT / "pyproject.toml").read_text())
    wanted = [each for each in project["project"]["dependencies"] if not each.startswith(_NOT_NEEDED)]
    wanted += [*project["project"]["optional-dependencies"][f"cu{cuda}"], *_FOR_TESTS]
    torch = [each for each in wanted if each.startswith("torch>")]
    if download:
        pip = ["download", "--dest", str(wheels)]
        ours = [*pip, *project["build-system"]["requires"], *_BUILD_TOOLS]
    else:
        pip = ["install", "--no-index", "--find-links", str(wheels)] if wheels else ["install"]
        ours = [*pip, "--no-deps", "--editable", str(_ROOT)]
    if cuda == 12 and "--no-index" not in pip:  # nothing else depends on torch, so PyPI's CUDA 13 build stays out
        others = [each for each in wanted if each not in torch]
        return [[*pip, "--index-url", _CUDA_12_INDEX, *torch], [*pip, *others], ours]
    return [[*pip, *wanted], ours]


def pip_commands_for_host(cuda: int, wheels: Path, build_folder: Path, *, download: bool) -> list[list[str]]:
    """The headers go to a folder of their own, where the host's torch does not take them for its CUDA."""
    build = tomllib.loads((_ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    alone = [each.format(cuda=cuda) for each in _ALONE]
    if download:
        save = ["download", "--dest", str(wheels)]
        return [[*save, *_SMALL, *build], [*save, "--no-deps", *alone]]
    offline = ["install", "--no-index", "--find-links", str(wheels)]
    return [
        [*offline, *_SMALL],
        [*offline, "--no-deps", *alone],
        [*offline, "--upgrade", "--target", str(build_folder), *build],
        [*offline, "--no-deps", "--no-build-isolation", "--force-reinstall", str(_ROOT)],
    ]


def _make_environment(folder: Path, *, sees_host: bool) -> None:
    venv.create(folder, with_pip=True, symlinks=True)
    if sees_host:
        packages = sysconfig.get_path("purelib", "venv", {"base": str(folder)})
        Path(packages, "host.pth").write_text("".join(f"{each}\n" for each in sys.path[1:] if "-packages" in each))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuda", type=int, choices=(12, 13), help="by default, what the driver runs")
    parser.add_argument("--wheels", type=Path, help="install from this folder, with no network")
    parser.add_argument("--download", action="store_true", help="only fill --wheels, on a machine with a network")
    parser.add_argument("--host", action="store_true", help="use this Python's torch, transformers and CuPy")
    options = parser.parse_args()
    if options.host and not options.wheels:
        parser.error("--host needs --wheels")
    if options.download and not (options.wheels and options.cuda):
        parser.error("--download needs --wheels and --cuda")
    if options.wheels and not options.download and not any(options.wheels.glob("*.whl")):
        parser.error(f"{options.wheels} holds no wheels: docs/guides/real-gpu.md says how to fill it")
    cuda = options.cuda or (_hosts_cuda() if options.host else drivers_cuda())
    folder = _ROOT / ".venv-gpu" / ("host" if options.host else f"cu{cuda}")
    python, variables = str(folder / "bin/python"), dict(os.environ)
    _make_environment(folder, sees_host=options.host and not options.download)
    if options.host:
        pips = pip_commands_for_host(cuda, options.wheels, folder / "build", download=options.download)
    else:
        pips = pip_commands(cuda, options.wheels, download=options.download)
    for arguments in pips:
        if "--no-build-isolation" in arguments:
            variables["PYTHONPATH"] = str(folder / "build")
        if code := subprocess.run([python, "-m", "pip", *arguments], stdout=sys.stderr, env=variables).returncode:
            sys.exit(code)
    print(python)


if __name__ == "__main__":
    main()
