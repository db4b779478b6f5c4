"""`alloclab exec allocator=NAME -- COMMAND`: runs a job for real under an allocator. This process becomes the job.

It needs neither Hydra nor torch, whose imports would delay every job by seconds.
"""

from __future__ import annotations

import argparse
import ctypes
import hashlib
import itertools
import json
import logging
import os
import re
import shutil
import signal
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import NoReturn

import yaml

from ...allocators import Allocator, AllocatorError, Pluggable, in_job, load_backend
from ...allocators.caching import SETTINGS_VARIABLES
from ...allocators.interface import folder_of_backend
from ...allocators.offsets import AtOffsets, FromColumns
from ...devices import discover
from ...devices.libraries import library_path
from ...devices.presets import preset
from ...devices.units import format_bytes, parse_bytes
from ...devices.whole_file import whole_file
from ...probe.torch_import import STARTUP_FOLDER, STARTUP_VARIABLE
from ...trials.errors import BadInput

_KEYS = "allocator, allocator.OPTION, utilization and budget"


def main(arguments: Sequence[str]) -> NoReturn:
    parser = argparse.ArgumentParser(
        prog="alloclab exec",
        usage="%(prog)s [allocator=NAME] [allocator.OPTION=VALUE]\n"
        "                     [utilization=SHARE | budget=SIZE] -- COMMAND",
        description="Run a job on a real card under an allocator, remap by default. This is no trial: the job computes "
        "and writes its files, and its output, signals and exit status are its own. It may use the whole card unless "
        "you give a cap. With -v, each process says when the allocator starts to serve it.",
    )
    parser.add_argument("--config-dir", type=Path, metavar="FOLDER", help="has allocator/NAME.yaml, of a plug-in")
    parser.add_argument("keys", nargs="*", help=argparse.SUPPRESS)
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    options, command = parser.parse_intermixed_args(arguments[:cut]), arguments[cut + 1 :]
    if not command:
        raise BadInput("give the job's command after --, as in: exec allocator=remap -- python train.py")
    if "=" in command[0]:  # as a shell takes NAME=VALUE before a program
        command = ["env", *command]
    keys = _read_keys(options.keys)
    order, allocator = _choose_allocator(keys, options.config_dir)
    if not (program := shutil.which(command[0])):
        raise BadInput(f"{command[0]} was not found, or cannot be run")
    _require_a_card()
    if isinstance(allocator, Pluggable):
        _refuse_isolated_python(command)
        environment = _loading(_with_cap(order, allocator, keys))
    elif "budget" in keys or "utilization" in keys:
        raise BadInput(f"{allocator.name} takes no cap here: let the job call set_per_process_memory_fraction")
    else:
        environment = {key: value for key, value in os.environ.items() if key not in SETTINGS_VARIABLES}
        environment["PYTORCH_CUDA_ALLOC_CONF"] = allocator.torch_options()
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execve(program, list(command), environment)
    except OSError as error:
        raise BadInput(f"{command[0]} cannot be run: {error.strerror}") from error


def _read_keys(arguments: Sequence[str]) -> dict[str, str]:
    keys = {}
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if not equals or not re.fullmatch(r"allocator(\.\w+)?|utilization|budget", key):
            raise BadInput(f"{argument} has no part in exec, which takes {_KEYS}")
        keys[key] = value
    return keys


def _choose_allocator(keys: dict[str, str], config_dir: Path | None) -> tuple[in_job.Order, Allocator]:
    name = keys.get("allocator", "remap")
    own = config_dir / "allocator" / f"{name}.yaml" if config_dir else None
    try:
        options = yaml.safe_load(own.read_bytes()) if own and own.exists() else preset("allocator", name)
        options |= {key.partition(".")[2]: yaml.safe_load(value) for key, value in keys.items() if "." in key}
        backend = str(options.pop("backend", ""))
        allocator = load_backend(backend)(**options)
        if isinstance(allocator, AtOffsets) and (columns := allocator.columns()):
            backend, options = f"{FromColumns.__module__}.FromColumns", {"file": _kept(columns)}
    except (AllocatorError, TypeError, ValueError, yaml.YAMLError) as error:
        raise BadInput(f"allocator={name}: {error}") from error
    native_folder, is_verbose = library_path("allocators").parents[1], logging.getLogger("alloclab").level > 0
    return in_job.Order(backend, options, str(native_folder), folder_of_backend(backend), is_verbose), allocator


def _kept(columns: bytes) -> str:
    """Nothing of ours outlives the job to delete a temporary file, so a plan goes into the cache."""
    from ...trials.records.files import cache_folder

    path = cache_folder() / "plans" / f"{hashlib.sha256(columns).hexdigest()}.columns"
    path.parent.mkdir(parents=True, exist_ok=True)
    with whole_file(path) as partial:
        partial.write_bytes(columns)
    return str(path)


def _require_a_card() -> None:
    """Asks the driver directly, which is quick. The longer way is only for finding out what is wrong."""
    count = ctypes.c_int()
    try:
        driver = ctypes.CDLL("libcuda.so.1")
        if not (driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))) and count.value:
            return
    except OSError:
        pass
    why = discover.why_no_real_gpu() or "no CUDA GPU was found"
    raise BadInput(f"exec runs a job on a real card, and {why}. To try the job on a virtual one, leave out exec")


def _refuse_isolated_python(command: Sequence[str]) -> None:
    program, *arguments = [*itertools.dropwhile(lambda word: word == "env" or "=" in word, command)] or [""]
    flags = itertools.takewhile(re.compile(r"-[bBdEiIOPqsSuvx]+").fullmatch, arguments)
    if Path(program).name.startswith("python") and set("".join(flags)) & set("EIS"):
        raise BadInput("an isolated Python cannot load the allocator: leave out -E, -I and -S")


def _with_cap(order: in_job.Order, allocator: Pluggable, keys: dict[str, str]) -> in_job.Order:
    if "budget" in keys and "utilization" in keys:
        raise BadInput("budget and utilization set the same cap: give only one")
    if not ("budget" in keys or "utilization" in keys or allocator.takes_whole_cap):
        return order
    if not (cards := discover.real_gpus()):
        raise BadInput(f"the card's size is not known: {discover.why_no_real_gpu()}")
    card, key = cards[0], "budget" if "budget" in keys else "utilization"
    try:
        if key == "budget":
            order = replace(order, budget_bytes=(budget_bytes := parse_bytes(keys[key])))
        else:
            order = replace(order, utilization=(utilization := float(keys.get(key, 1))))
            budget_bytes = utilization * card.total_bytes
    except ValueError as error:
        raise BadInput(f"{key}: {error}") from error
    if not card.context_bytes < budget_bytes <= card.total_bytes:
        least, most = format_bytes(card.context_bytes), format_bytes(card.total_bytes)
        raise BadInput(f"{key}={keys[key]} must be above the context's {least}, and at most the card's {most}")
    return replace(order, context_bytes=card.context_bytes)


def _loading(order: in_job.Order) -> dict[str, str]:
    """The environment in which every Python loads the allocator."""
    environment = os.environ | {in_job.VARIABLE: json.dumps(asdict(order)), STARTUP_VARIABLE: STARTUP_FOLDER}
    keeper = library_path("keep_path")
    first = {"PYTHONPATH": STARTUP_FOLDER, "LD_PRELOAD": str(keeper)}
    if " " in str(keeper):  # at which the loader would split it
        first |= {"LD_PRELOAD": keeper.name, "LD_LIBRARY_PATH": str(keeper.parent)}
    for variable, path in first.items():
        environment[variable] = os.pathsep.join(filter(None, (path, environment.get(variable))))
    return environment
