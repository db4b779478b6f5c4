"""What this machine offers, found without importing torch or starting CUDA in this process."""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys

from .device import PAGE_BYTES, Device, DeviceError
from .list_cards import Driver
from .torch_build import INSTALL_CUDA_BUILD, Build, torch_build, why_it_cannot_host
from .units import format_bytes

_INSTALL_CUDA_12 = "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cu126"
_LEAST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version
# From this CUDA version on, PyTorch's wheels have kernels for the first capability, and for majors up to the last.
_KERNELS = {(12, 0): ((5, 0), 9), (12, 8): ((7, 5), 12)}
_NEXT_STEPS = {
    "SYSTEM_DRIVER_MISMATCH": "The driver was updated while its old kernel module is loaded: reboot",
    "COMPAT_NOT_SUPPORTED_ON_DEVICE": "Take CUDA's compat folder off LD_LIBRARY_PATH, or reboot after a driver update",
    "SYSTEM_NOT_READY": "Start nvidia-fabricmanager",
    "INVALID_DEVICE": "Check CUDA_VISIBLE_DEVICES",
}


@functools.cache
def driver() -> Driver:
    command = [sys.executable, "-P", "-m", f"{__package__}.list_cards"]
    try:
        asked = subprocess.run(command, capture_output=True, text=True, timeout=60)
    except subprocess.TimeoutExpired:
        return Driver(failure="it did not answer within a minute")
    if asked.returncode:
        last_words = asked.stderr.strip().rpartition("\n")[2] or f"exit code {asked.returncode}"
        return Driver(failure=f"listing its cards crashed ({last_words})")
    found = json.loads(asked.stdout.splitlines()[-1])  # a shared card's driver shim may print lines of its own
    cards = [Device(**card | {"capability": tuple(card["capability"])}) for card in found["cards"]]
    return Driver(found["cuda_version"], cards, found["failure"])


def real_gpus() -> list[Device]:
    """All that the driver lists, whether or not the installed torch can use them."""
    return driver().cards


def visible_cards() -> dict[str, Device]:
    """By the value of CUDA_VISIBLE_DEVICES that selects each alone."""
    cards, visible = real_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return dict(zip(visible.split(",") if visible else map(str, range(len(cards))), cards, strict=False))


def can_host_virtual(build: Build | None = None) -> bool:
    """`build` is that of a job's own environment, here and below. Without it, alloclab's own is meant."""
    return why_no_virtual(build) is None


def why_no_virtual(build: Build | None = None) -> str | None:
    return why_it_cannot_host(build or torch_build())


def require_virtual_host(build: Build | None = None) -> None:
    if why := why_no_virtual(build):
        raise DeviceError(why)


def why_unusable(card: Device, build: Build | None = None) -> str | None:
    """What keeps torch from running on this card, and what to do about it."""
    version, cuda = build or torch_build()
    if cuda is None:
        return f"torch {version} is built without CUDA and cannot use the {card.name}. {INSTALL_CUDA_BUILD} torch"
    major, minor = (int(part) for part in cuda.split(".")[:2])
    if 0 < (offered := driver().cuda_version) < 1000 * major:
        release = f"release {_LEAST_DRIVERS[major]} or later" if major in _LEAST_DRIVERS else "a later release"
        return (
            f"the driver runs CUDA {offered // 1000}.{offered % 1000 // 10}, and torch {version} needs CUDA {major}. "
            f"Update the driver to {release}, or install a CUDA 12 build of torch: {_INSTALL_CUDA_12}"
        )
    oldest, newest_major = _KERNELS[max((each for each in _KERNELS if each <= (major, minor)), default=(12, 0))]
    capability = ".".join(map(str, card.capability))
    lacking = f"torch {version} has no kernels for the {card.name}, of compute capability {capability}"
    if card.capability < oldest:
        return f"{lacking}. The CUDA 12.6 build has them from 5.0: {_INSTALL_CUDA_12}"
    if card.capability[0] > newest_major:
        return f"{lacking}. Install a newer build: pip install --upgrade --force-reinstall torch"
    if card.available_bytes < card.context_bytes + PAGE_BYTES:
        return f"other processes hold {format_bytes(card.others_bytes)} of the {card.name}: see nvidia-smi"
    return None


def why_no_real_gpu(build: Build | None = None) -> str | None:
    """Why a GPU that this machine seems to have cannot be used. None if it can, or if there is none."""
    if cards := real_gpus():
        return why_unusable(cards[0], build)
    if not (failure := driver().failure):
        return None
    next_step = next((text for error, text in _NEXT_STEPS.items() if failure.endswith(error)), "Check nvidia-smi")
    return f"the CUDA driver is installed, but {failure}. {next_step}"


def has_usable_gpu(build: Build | None = None) -> bool:
    return bool(real_gpus()) and why_no_real_gpu(build) is None


def require_real_gpu(build: Build | None = None) -> Device:
    if why := why_no_real_gpu(build):
        raise DeviceError(why)
    if not real_gpus():
        raise DeviceError("no CUDA GPU was found. Use device=rtx3090 or another virtual card, or device=cpu")
    return real_gpus()[0]
