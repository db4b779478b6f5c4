"""Process groups whose other ranks do not run. NCCL's is PyTorch's own; gloo's would open sockets, and is replaced."""

from __future__ import annotations

import atexit
import os
import types
from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d

from ...devices.patching import Original, patch, wrap
from ...devices.torch_names import RANKS
from ...devices.virtual import VirtualGPU
from ..hooks import Hooks
from ..timing.communication import Communication
from ..values.host_values import host_values
from .differences import Differences
from .lone_store import LoneStore
from .mail import Mail
from .nccl_buffers import NcclBuffers
from .objects import answer_object_calls
from .pipelines import adapt_pipelines

_NEW_GROUP = "torch.distributed.distributed_c10d:_new_process_group_helper"
_CAN_RENAME = hasattr(dist.ProcessGroup, "_set_default_backend")

# NCCL's watchers for hung ranks poll the store from threads of their own, and record a stack for each collective.
_NO_WATCHERS: dict[str, str] = dict.fromkeys(
    (
        "TORCH_NCCL_ENABLE_MONITORING",
        "TORCH_NCCL_DUMP_ON_TIMEOUT",
        "TORCH_NCCL_PROPAGATE_ERROR",
        "TORCH_FR_BUFFER_SIZE",
        "TORCH_NCCL_TRACE_BUFFER_SIZE",
    ),
    "0",
)


def _lone_gloo() -> type:
    fake: Any = _distributed_c10d.FakeProcessGroup
    if hasattr(fake, "_create_internal"):
        fake._set_sequence_number_for_group = lambda self: None

        class OfFakes(type):
            def __instancecheck__(cls, backend: object) -> bool:
                return isinstance(backend, fake)

        class LoneGloo(metaclass=OfFakes):
            def __new__(cls, _store: Any, rank: int, size: int, *_: Any, **__: Any) -> Any:
                return fake._create_internal(rank, size, fake.Options())

        return LoneGloo

    class EarlierLoneGloo(fake):
        """Releases without that method check the backend's class, and number its collectives."""

        options: Any = None  # in place of a property that cannot be set

        def __init__(self, _store: Any, rank: int, size: int, *_: Any, **__: Any) -> None:
            super().__init__(rank, size)
            self.options = types.SimpleNamespace()

        def _set_sequence_number_for_group(self) -> None:
            pass

    return EarlierLoneGloo


def _rename_gloo(group: Any) -> None:
    """DDP's logger takes whatever is named gloo in C++ for gloo's own class. Python still calls it gloo."""
    custom = dist.ProcessGroup.BackendType.CUSTOM
    for device in group._device_types:
        group._register_backend(device, custom, group._get_backend(device))
    if _CAN_RENAME:
        group._set_default_backend(custom)


def record_real_rank(hooks: Hooks) -> None:
    @wrap(_NEW_GROUP)
    def record_then_create(
        new_group: Original, size: int, rank: int, members: list[int], *args: Any, **kwargs: Any
    ) -> Any:
        if not members:  # the default group
            hooks.figures.update({"world_size": size, "rank": rank})
        return new_group(size, rank, members, *args, **kwargs)


def mirror_groups(hooks: Hooks, gpu: VirtualGPU, buffers: NcclBuffers) -> None:
    LoneStore.refuse = hooks.refuse
    patch("torch.distributed:TCPStore", LoneStore)
    patch("torch.distributed.rendezvous:TCPStore", LoneStore)
    patch("torch.distributed.rendezvous:FileStore", lambda _path, world_size: LoneStore(world_size=world_size))
    patch("torch.distributed.distributed_c10d:ProcessGroupGloo", _lone_gloo())
    patch("torch.distributed.rpc:init_rpc", lambda *_, **__: hooks.refuse("rpc"))

    @wrap(_NEW_GROUP)
    def create_alone(new_group: Original, *args: Any, **kwargs: Any) -> Any:
        size, rank, members, backend, _store, *more = args
        hooks.uses(RANKS)
        if not members:  # the default group
            _become_rank(hooks, gpu, rank, size)
        if size > 1 and backend != "gloo":
            buffers.expect_a_communicator(size, str(backend))
        gpu.library.vgpu_announce_group(size)
        named = "cpu:gloo,cuda:gloo" if backend == "gloo" and not _CAN_RENAME else backend
        group, store = new_group(size, rank, members, named, LoneStore(world_size=size), *more, **kwargs)
        if isinstance(group, dist.ProcessGroup) and (group.name() == "gloo" or backend == "gloo"):
            _rename_gloo(group)
            dist.distributed_c10d._world.pg_map[group] = backend, store
        return group, store

    @wrap("torch.distributed:ProcessGroup.split_group")
    def announce_then_split(split: Original, parent: Any, ranks: list[int], *args: Any, **kwargs: Any) -> Any:
        """NCCL learns a split's size from the other ranks, and the backend `nccl2` asks for it at once."""
        gpu.library.vgpu_announce_group(len(ranks))
        return split(parent, ranks, *args, **kwargs)

    @wrap("torch.distributed.checkpoint.default_planner:_validate_global_plan", lazily=True)
    def accept_partial_checkpoints(check: Original, *_: Any) -> Any:
        """The other ranks' plans repeat this one's, so the shards do not cover their tensors. No plan has no faults."""
        from torch.distributed.checkpoint.metadata import Metadata

        return check([], Metadata({}))

    adapt_pipelines()
    if values := host_values():
        mail = Mail(hooks, values.store)
        answer_object_calls(hooks, mail)
        values.collectives.deliver = mail.pass_on
        values.collectives.observers += [
            lambda call: gpu.library.vgpu_announce_group(call.group.size()),
            buffers.count,
            Communication(hooks, gpu).announce,
            Differences(hooks, mail).observe,
        ]


def _become_rank(hooks: Hooks, gpu: VirtualGPU, rank: int, world_size: int) -> None:
    hooks.figures.update({"world_size": world_size, "rank": rank})
    os.environ.update(_NO_WATCHERS)
    levels = _distributed_c10d.DebugLevel
    if _distributed_c10d.get_debug_level() == levels.DETAIL:  # it compares each call with the other ranks'
        _distributed_c10d.set_debug_level(levels.INFO)
    if world_size == 1:
        return
    if hooks.settings.real_numbers:
        hooks.refuse("ranks_with_real_numbers", world_size=world_size)
    gpu.library.vgpu_let_host_run_ahead()
    atexit.register(_leave_groups)


def _leave_groups() -> None:
    """For a job that does not. NCCL's watchdog would crash on a collective that is pending as Python ends."""
    if dist.is_initialized():
        dist.destroy_process_group()
