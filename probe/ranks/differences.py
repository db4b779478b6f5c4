"""Signs that other ranks do not hold what this one holds: ranks that must run too, or else doubts."""

from __future__ import annotations

import sys
import traceback
from collections import Counter

import torch.distributed as dist

from ...devices.units import MIB
from ..hooks import Hooks
from ..values.collectives import Collective
from ..values.operators import tensors_in
from ..values.source_lines import caller, shortened, users_line
from . import pipelines
from .mail import Mail

_LARGE_BYTES = MIB  # smaller messages are seeds, flags and metrics
# These send from one rank only to make equal what every rank already holds.
_EQUALIZERS = ("torch.nn.parallel.distributed", "torch.distributed.tensor._api")
_COPIES_OF_A_PARAMETER = 4  # that its owner may hold: its own, the optimizer's two, and one in float32


class Differences:
    def __init__(self, hooks: Hooks, mail: Mail) -> None:
        self._hooks, self._mail = hooks, mail
        self._before_training: Counter[int] = Counter()  # bytes that each root has broadcast
        self._stakes: dict[str, tuple[int, dict[str, object]]] = {}  # by code, the most that another rank may add
        hooks.at_end.append(self._report)

    def observe(self, call: Collective) -> None:
        size_bytes = sum(tensor.nbytes for tensor in tensors_in(call.outputs) or tensors_in(call.inputs))
        if call.group.size() == 1:
            return
        if call.kind in ("send", "recv"):
            if not self._hooks.settings.every_rank and not self._hooks.measurement.capture.has_found("ranks_send"):
                self._hooks.found("ranks_send", line=_line(), rank=dist.get_rank())
        elif size_bytes < _LARGE_BYTES:
            return
        elif call.kind in ("broadcast", "scatter", "gather"):
            self._observe_root(call, size_bytes)
        elif _is_uneven(call):
            self._note("uneven_shares", size_bytes * call.group.size(), call)

    def _observe_root(self, call: Collective, size_bytes: int) -> None:
        root = dist.get_global_rank(call.group, call.root or 0)
        runs_too = self._hooks.settings.every_rank and root in (0, dist.get_world_size() - 1)
        if root == dist.get_rank() or runs_too or _only_equalizes():
            return
        if not self._hooks.figures.get("steps"):  # it may have loaded the whole model
            self._before_training[root] += size_bytes
        copies = _COPIES_OF_A_PARAMETER if call.kind == "broadcast" else call.group.size()
        self._note("large_root", max(size_bytes * copies, self._before_training[root]), call)

    def _note(self, code: str, size_bytes: int, call: Collective) -> None:
        if size_bytes > self._stakes.get(code, (0,))[0]:
            self._stakes[code] = size_bytes, {"line": _line(), "collective": call.kind}

    def _report(self) -> None:
        for code, (size_bytes, where) in self._stakes.items():
            self._hooks.found("other_ranks", sign=code, size_bytes=size_bytes, **where)
        if self._mail.peers:
            # The last rank of all may be a stage of another pipeline, whose earlier stages do not run.
            last = [] if pipelines.MODULE in sys.modules else [self._hooks.figures["world_size"] - 1]
            self._hooks.measurement.capture.ranks_to_run = sorted({*self._mail.peers, *last})


def _line() -> str:
    return shortened(users_line() or caller())


def _only_equalizes() -> bool:
    return any(frame.f_globals.get("__name__") in _EQUALIZERS for frame, _ in traceback.walk_stack(None))


def _is_uneven(call: Collective) -> bool:
    if call.kind not in ("all_to_all", "all_gather"):
        return False
    shares = call.arguments.get("output_split_sizes") or []
    if len(outputs := tensors_in(call.outputs)) == call.group.size() and "output_tensors" in call.arguments:
        shares = [tensor.numel() for tensor in outputs]
    return len(set(shares)) > 1
