"""Ranks run one after another, so a later one can be given the small tensors that an earlier one sent it.

PyTorch sends Python objects as tensors of bytes, so they arrive too.
"""

from __future__ import annotations

import pickle
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..hooks import Hooks
from ..values import value_store as values
from ..values.collectives import Collective
from ..values.operators import tensors_in
from ..values.value_store import Certainty, ValueStore

_MOST_ELEMENTS, _MOST_BYTES_OF_OBJECTS = 1 << 16, 1 << 22

Route = tuple[str, int, tuple[int, ...]]  # the kind of call, the sender, and who receives
Letter = tuple[torch.dtype, bytes] | None  # None for a tensor whose values are unknown or many


def _letter(tensor: Tensor) -> Letter:
    most = _MOST_BYTES_OF_OBJECTS if tensor.dtype == torch.uint8 else _MOST_ELEMENTS
    if not 0 < tensor.numel() <= most or values.certainty_of(tensor) <= Certainty.GUESSED:
        return None
    return tensor.dtype, bytes(values.read(tensor).detach().flatten().contiguous().view(torch.uint8).tolist())


def _records(path: Path) -> Iterator[tuple[Route, list[Letter]]]:
    """A rank that was stopped may have left half of its last one."""
    if not path.exists():
        return
    with path.open("rb") as file:
        while True:
            try:
                yield pickle.load(file)
            except (EOFError, pickle.UnpicklingError):
                return


def route_of(kind: str, sender: int, group: Any) -> Route:
    receivers = [dist.get_rank()] if kind == "recv" else dist.get_process_group_ranks(group or dist.group.WORLD)
    return kind, sender, (receivers[0], receivers[-1], len(receivers))


class Mail:
    def __init__(self, hooks: Hooks, store: ValueStore) -> None:
        self._settings, self._store = hooks.settings, store
        self._inbox: defaultdict[Route, deque[list[Letter]]] = defaultdict(deque)
        self.peers: set[int] = set()  # that this rank sends to, or receives from
        for rank in self._settings.ranks_before:
            for route, letters in _records(self._file_of(rank)):
                self._inbox[route].append(letters)

    def _file_of(self, rank: int) -> Path:
        return Path(self._settings.mail_folder, f"{rank}.mail")

    def holds(self, route: Route) -> bool:
        return bool(self._inbox.get(route))

    def has_run_out(self, route: Route) -> bool:
        """Whether the sender used this route, and was stopped sooner than this rank."""
        return route in self._inbox and not self._inbox[route]

    def pass_on(self, call: Collective) -> None:
        """After the collective has run."""
        if not self._settings.every_rank or call.group.size() == 1:
            return
        own = dist.get_rank()
        if call.kind == "send":
            self.peers.add(peer := dist.get_global_rank(call.group, call.arguments["dst"]))
            self._post(("recv", own, (peer, peer, 1)), tensors_in(call.inputs))
        elif call.kind == "recv" and "src" in call.arguments:
            self.peers.add(peer := dist.get_global_rank(call.group, call.arguments["src"]))
            self._deliver(route_of("recv", peer, call.group), tensors_in(call.outputs))
        elif call.kind in ("broadcast", "scatter") and call.root is not None:
            route = route_of(call.kind, dist.get_global_rank(call.group, call.root), call.group)
            if route[1] == own:
                self._post(route, tensors_in(call.inputs))
            else:
                self._deliver(route, tensors_in(call.outputs), call.group.rank() if call.kind == "scatter" else 0)

    def _post(self, route: Route, tensors: list[Tensor]) -> None:
        with self._file_of(route[1]).open("ab") as file:
            pickle.dump((route, [_letter(each) for each in tensors]), file)

    def _deliver(self, route: Route, targets: list[Tensor], first: int = 0) -> None:
        if not self.holds(route):
            return
        for target, letter in zip(targets, self._inbox[route].popleft()[first:], strict=False):
            fits = letter and (letter[0], len(letter[1])) == (target.dtype, target.nbytes)
            if letter and fits and self._store.admits(target, Certainty.EXACT):
                value = torch.frombuffer(bytearray(letter[1]), dtype=target.dtype).view(target.shape)
                self._store.write(target.detach(), value, Certainty.EXACT)
