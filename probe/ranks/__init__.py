"""Distributed jobs. On the virtual GPU one rank runs at a time; on a real one every rank runs."""

from ..hooks import Hooks
from .ddp_buckets import free_old_buckets_in_time
from .groups import mirror_groups, record_real_rank
from .launchers import start_one_rank
from .nccl_buffers import NcclBuffers
from .other_cards import watch_other_cards
from .several_cards import follow_several_cards


def install(hooks: Hooks) -> None:
    if hooks.measurement.device.kind == "cpu":
        return
    if not (gpu := hooks.measurement.gpu):
        record_real_rank(hooks)
        return
    start_one_rank(hooks, gpu)
    watch_other_cards(hooks, gpu)
    buffers = NcclBuffers(hooks, gpu)
    mirror_groups(hooks, gpu, buffers)
    follow_several_cards(hooks, gpu, buffers)
    free_old_buckets_in_time()
