"""torchrun and mp.spawn start only the chosen rank, and meet no other machine."""

from __future__ import annotations

import faulthandler
import functools
import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from ...devices.patching import patch, wrap
from ...devices.virtual import MOST_CARDS, VirtualGPU, with_cards
from ..hooks import Hooks

LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}  # for scripts that read them; nothing listens
_MOST_RANKS = 1 << 20

_this_process: list[tuple[Hooks, VirtualGPU]] = []  # for a spawned worker, which gets only what can be pickled


def start_one_rank(hooks: Hooks, gpu: VirtualGPU) -> None:
    _this_process.append((hooks, gpu))
    patch("torch.distributed.launcher.api:launch_agent", functools.partial(_launch, hooks), lazily=True)
    for module in ("torch.multiprocessing", "torch.multiprocessing.spawn"):
        wrap(f"{module}:start_processes")(functools.partial(_start_processes, hooks))


def place_of_rank(hooks: Hooks, machines: int, per_machine: int) -> tuple[int, int]:
    """The chosen rank's machine and local rank."""
    rank, world_size = hooks.settings.rank, machines * per_machine
    if rank >= world_size:
        raise ValueError(f"rank={rank} is outside the job, whose ranks are 0 to {world_size - 1}")
    if world_size > _MOST_RANKS:
        hooks.refuse("too_many_ranks", world_size=world_size, most=_MOST_RANKS)
    machine, local_rank = divmod(rank, per_machine)
    if local_rank >= MOST_CARDS:
        hooks.refuse("too_many_cards", rank=rank, card=local_rank, most=MOST_CARDS)
    return machine, local_rank


def _launch(hooks: Hooks, config: Any, entrypoint: Callable[..., Any] | str, args: list[Any], **_: Any) -> Any:
    """Takes the place of torchrun's agent. An elastic job gets its fewest machines, where each rank holds most."""
    from torch.distributed.elastic.utils.api import macros

    _remove_empty_log_folder(config)
    variables = _variables_of_rank(hooks, config)
    hooks.figures.update({"world_size": int(variables["WORLD_SIZE"]), "rank": hooks.settings.rank})
    if variables["WORLD_SIZE"] == "1":
        hooks.found("torchrun_one_rank")
    args = macros.substitute(args, variables["LOCAL_RANK"])
    if isinstance(entrypoint, str):
        if code := subprocess.run([entrypoint, *args], env=os.environ | variables, check=False).returncode:
            end_as_the_rank_did(code)
        return {}
    os.environ.update(variables)
    _this_process[0][1].show_cards(config.nproc_per_node)
    return {hooks.settings.rank: entrypoint(*args)}


def _remove_empty_log_folder(config: Any) -> None:
    """torchrun has already made a temporary one for its agent."""
    if os.path.basename(folder := config.logs_specs.root_log_dir).startswith("torchelastic_"):
        with suppress(OSError):
            os.rmdir(folder)


def end_as_the_rank_did(code: int) -> NoReturn:
    if code < 0:
        faulthandler.disable()  # the rank has printed the stack that matters
        os.kill(os.getpid(), -code)
    raise SystemExit(code)


def _variables_of_rank(hooks: Hooks, config: Any) -> dict[str, str]:
    machines, per_machine, rank = config.min_nodes, config.nproc_per_node, hooks.settings.rank
    machine, local_rank = place_of_rank(hooks, machines, per_machine)
    sees_one_card = getattr(config, "virtual_local_rank", False)
    variables = {
        "RANK": rank,
        "ROLE_RANK": rank,
        "GROUP_RANK": machine,
        "LOCAL_RANK": 0 if sees_one_card else local_rank,
        "WORLD_SIZE": machines * per_machine,
        "ROLE_WORLD_SIZE": machines * per_machine,
        "GROUP_WORLD_SIZE": machines,
        "LOCAL_WORLD_SIZE": per_machine,
        "ROLE_NAME": config.role,
        "TORCHELASTIC_RUN_ID": config.run_id or "none",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": config.max_restarts,
        "CUDA_VISIBLE_DEVICES": "0" if sees_one_card else with_cards(per_machine),
    }
    return {name: str(value) for name, value in variables.items()} | LOOPBACK


@dataclass
class _Worker:
    """One of mp.spawn's workers, started without the others."""

    function: Callable[..., Any]
    index: int
    count: int

    def __call__(self, _position: int, *args: Any) -> None:
        import torch  # noqa: F401 - this attaches the process, if the function's module has not

        hooks, gpu = _this_process[0]
        gpu.show_cards(self.count)  # a forked worker has not read CUDA_VISIBLE_DEVICES again
        hooks.at_end.append(functools.partial(self._doubt_if_no_rank, hooks))
        self.function(self.index, *args)

    def _doubt_if_no_rank(self, hooks: Hooks) -> None:
        if "world_size" not in hooks.figures:
            hooks.figures.update({"world_size": self.count, "rank": self.index})
            hooks.found("lone_worker", index=self.index, workers=self.count)


def _start_processes(
    hooks: Hooks, start: Any, fn: Any, args: Any = (), nprocs: int = 1, *more: Any, **options: Any
) -> Any:
    if nprocs == 1:
        return start(fn, args, nprocs, *more, **options)
    with _children_see_cards(nprocs):
        if not _may_wait_for_each_other(hooks, fn, args):
            _, index = place_of_rank(hooks, 1, nprocs)
            return start(_Worker(fn, index, nprocs), args, 1, *more, **options)
        if nprocs > MOST_CARDS:
            hooks.refuse("too_many_workers", workers=nprocs, most=MOST_CARDS)
        hooks.found("all_workers_ran", workers=nprocs)
        return start(fn, args, nprocs, *more, **options)


@contextmanager
def _children_see_cards(count: int) -> Iterator[None]:
    before = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    os.environ["CUDA_VISIBLE_DEVICES"] = with_cards(count)
    try:
        yield
    finally:
        os.environ["CUDA_VISIBLE_DEVICES"] = before


def _may_wait_for_each_other(hooks: Hooks, function: Any, args: Any) -> bool:
    """Whether the workers, or their parent, might wait for ever on a worker that was not started."""
    if "lightning" in getattr(function, "__module__", ""):  # its parent waits for rank 0 alone
        if hooks.settings.rank:
            hooks.refuse("ddp_spawn_rank")
        hooks.measurement.capture.ranks_to_run = []
        return False
    return any(map(_is_shared, args))


def _is_shared(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_is_shared, value.values() if isinstance(value, dict) else value))
    return type(value).__module__.startswith(("multiprocessing", "torch.multiprocessing"))
