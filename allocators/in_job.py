"""Loads an allocator into a process of a job that `alloclab exec` runs, at the moment that it imports torch.

Every Python that the job starts imports this, so it imports little.
"""

from __future__ import annotations

import json
import os
import sys
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from ..devices import Device, DeviceError
from ..devices.device import Room
from ..devices.on_import import on_import
from ..devices.patching import patch
from ..devices.torch_build import NEWEST_TORCH, OLDEST_TORCH, release_of
from .caching import SETTINGS_VARIABLES, set_torch_options
from .interface import AllocatorError, load_backend
from .pluggable import Pluggable

VARIABLE = "ALLOCLAB_EXEC"
_HAS_ITS_OWN = "the job installs a pluggable allocator of its own: take that out, or run it without alloclab exec"


@dataclass(frozen=True)
class Order:
    """What the command tells each process, as JSON in VARIABLE."""

    backend: str
    options: dict[str, Any]
    native_folder: str
    plug_in_folder: str
    verbose: bool
    context_bytes: int = 0
    budget_bytes: int | None = None
    utilization: float | None = None


def wait_for_torch() -> None:
    order = Order(**json.loads(os.environ[VARIABLE]))
    sys.modules["alloclab"].__path__.append(order.native_folder)
    on_import("torch", before=_drop_torch_settings, after=lambda: _install(order))


def _say(text: str) -> None:
    print(f"alloclab: {text}", file=sys.stderr, flush=True)


def _end(reason: str) -> NoReturn:
    """The job might catch an exception, and go on under another allocator."""
    _say(f"error: {reason}")
    sys.stdout.flush()
    os._exit(2)


def _drop_torch_settings() -> None:
    """PyTorch picks its backend as it is imported."""
    for variable in SETTINGS_VARIABLES:
        if value := os.environ.get(variable):
            _say(f"{variable}={value} is dropped, since PyTorch's own allocator is not the one in use")
    set_torch_options("")


def _install(order: Order) -> None:
    torch = sys.modules["torch"]
    if not torch.version.cuda:
        _end(f"the job's torch {torch.__version__} is built without CUDA")
    if not OLDEST_TORCH <= release_of(torch.__version__) <= NEWEST_TORCH:
        first, last = (".".join(map(str, release)) for release in (OLDEST_TORCH, NEWEST_TORCH))
        _end(
            f"alloclab's allocators have been checked under torch {first} to {last}, and the job has "
            f"{torch.__version__}. Upgrade alloclab, or use allocator=expandable"
        )
    try:
        allocator = load_backend(order.backend, order.plug_in_folder)(**order.options)
        assert isinstance(allocator, Pluggable)
        allocator.prepare(Device("cuda", "card", context_bytes=order.context_bytes))
        allocator.room = Room(0, 0)  # until the card is known
        allocator.follow_the_programs_settings()
        patch("torch._C:_cuda_changeCurrentAllocator", lambda _: _end(_HAS_ITS_OWN))
    except (AllocatorError, DeviceError) as error:
        _end(str(error))
    allocator.open_at_first_request(lambda each: _measure(each, order), _end)


def _measure(allocator: Pluggable, order: Order) -> None:
    cuda = sys.modules["torch"].cuda
    total_bytes = cuda.mem_get_info()[1]
    allocator.device = replace(allocator.device, total_bytes=total_bytes, capability=cuda.get_device_capability())
    allocator.measure_current_card(int(order.utilization * total_bytes) if order.utilization else order.budget_bytes)
    if order.verbose:
        _say(f"{allocator.name} serves cuda:{allocator.card()} in process {os.getpid()}")
