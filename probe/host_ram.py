"""Estimates the host RAM that a process would take in a real run.

Its resident size is too low with shapes only: weights that were never loaded, copies from the card and pinned memory
are pages that nobody touched. So the large tensors on the host are followed, and their untouched pages are added.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ..devices.patching import Original, wrap
from ..devices.units import KIB, MIB

_LEAST_BYTES = 256 * KIB  # of a tensor that is followed
_SHARE_THAT_MATTERS, _LEAST_CHANGE_BYTES = 0.005, 8 * MIB  # by which the peak may have risen before it is looked at
_PAGES_PROBED = 8
_BATCHES_PROBED = 8  # of each pass over a loader with workers
_RANKS_OF_A_MACHINE = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")

_mincore = ctypes.CDLL(None).mincore
_mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p)


def _bytes_in(path: str, *names: str) -> list[int]:
    """Fields of a file of /proc, which counts in KiB. Zeros for a process that has gone."""
    try:
        fields = dict(line.split()[:2] for line in Path(path).read_text().splitlines() if line.endswith(" kB"))
    except OSError:
        fields = {}
    return [int(fields.get(f"{name}:", 0)) * KIB for name in names]


def _resident_share(address: int, size_bytes: int) -> float:
    state, resident = ctypes.create_string_buffer(1), 0
    for probe in range(_PAGES_PROBED):
        page = (address + size_bytes * (2 * probe + 1) // (2 * _PAGES_PROBED)) // mmap.PAGESIZE * mmap.PAGESIZE
        resident += _mincore(page, 1, state) != 0 or state.raw[0] & 1
    return resident / _PAGES_PROBED


def _alive_in(storages: weakref.WeakValueDictionary[int, Any]) -> list[Any]:
    """Another thread may be adding one."""
    return [each for reference in storages.valuerefs() if (each := reference()) is not None]


def ranks_of_a_machine(world_size: int, cards: int) -> int:
    named = (os.environ.get(name, "") for name in _RANKS_OF_A_MACHINE)
    return min(next((int(each) for each in named if each.isdigit()), cards), world_size) or 1


class HostRam:
    """`pinned_bytes` gives what the virtual GPU has pinned, and `ours_bytes` what only a trial keeps in RAM."""

    def __init__(self, pinned_bytes: Callable[[], int], ours_bytes: Callable[[], int]) -> None:
        self._pinned_bytes, self._ours_bytes = pinned_bytes, ours_bytes
        self._storages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._pinned: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._workers_bytes: dict[int, int] = {}  # by the id of their iterator
        self._unmade: dict[int, list[Any]] = {}  # a witness and a size, by the witness's id
        self._followed_bytes = 0  # in `_storages`
        self._others_bytes = 0  # beside those and pinned memory, in the latest estimate
        self._peak_bytes = 0

    def note(self, tensor: Any) -> None:
        """One on the host that an operator has returned."""
        storage = tensor.untyped_storage()
        if storage.nbytes() < _LEAST_BYTES or id(storage) in self._storages or id(storage) in self._pinned:
            return
        if self._pinned_bytes() and tensor.is_pinned():
            self._pinned[id(storage)] = storage
        else:
            self._storages[id(storage)] = storage
            self._count(storage.nbytes())
            weakref.finalize(storage, self._count, -storage.nbytes()).atexit = False
        likely_bytes = self._others_bytes + self._followed_bytes + self._pinned_bytes()
        if likely_bytes > self._peak_bytes * (1 + _SHARE_THAT_MATTERS) + _LEAST_CHANGE_BYTES:
            self.sample()

    def _count(self, more_bytes: int) -> None:
        self._followed_bytes += more_bytes

    def count_unmade(self, sizes: Iterable[tuple[Any, int]]) -> None:
        """Memory that was never taken, each after an object on the host that lives as long as it would have."""
        for witness, size_bytes in sizes:
            self._unmade.setdefault(id(witness), [witness, 0])[1] += size_bytes
        self.sample()

    def _unmade_bytes(self) -> int:
        """Lists and strings cannot be referred to weakly. One that only we still hold has two references."""
        self._unmade = {key: each for key, each in self._unmade.copy().items() if sys.getrefcount(each[0]) > 2}
        return sum(size_bytes for _, size_bytes in self._unmade.values())

    def watch_loaders(self, bytes_of: Callable[[Any], int]) -> None:
        @wrap("torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._next_data")
        def fetch_then_measure(fetch: Original, iterator: Any) -> Any:
            batch = fetch(iterator)
            if iterator._num_yielded < _BATCHES_PROBED:
                own = (_bytes_in(f"/proc/{each.pid}/smaps_rollup", "Private_Dirty")[0] for each in iterator._workers)
                waiting_bytes = iterator._prefetch_factor * iterator._num_workers * bytes_of(batch)
                if (key := id(iterator)) not in self._workers_bytes:
                    weakref.finalize(iterator, self._workers_bytes.pop, key).atexit = False
                self._workers_bytes[key] = max(self._workers_bytes.get(key, 0), sum(own) + waiting_bytes)
                self.sample()
            return batch

    def sample(self) -> None:
        """Counts what is this process's own. The pages of files, such as libraries, are shared."""
        untouched_bytes = float(self._pinned_bytes() + self._unmade_bytes())
        for storage in _alive_in(self._storages):
            untouched_bytes += storage.nbytes() * (1 - _resident_share(storage.data_ptr(), storage.nbytes()))
        for storage in _alive_in(self._pinned):
            untouched_bytes -= storage.nbytes() * _resident_share(storage.data_ptr(), storage.nbytes())
        resident_bytes = sum(_bytes_in("/proc/self/status", "RssAnon", "RssShmem")) - self._ours_bytes()
        now_bytes = int(resident_bytes + untouched_bytes + sum(self._workers_bytes.copy().values()))
        self._others_bytes = now_bytes - self._followed_bytes - self._pinned_bytes()
        self._peak_bytes = max(self._peak_bytes, now_bytes)

    def of_a_machine(self, ranks: int) -> int:
        """With so many ranks like this one. Linux's own peak has what came and went between two samples."""
        self.sample()
        (shared_bytes,) = _bytes_in("/proc/self/status", "RssFile")
        (most_bytes,) = _bytes_in("/proc/self/status", "VmHWM")
        return shared_bytes + ranks * max(self._peak_bytes, most_bytes - shared_bytes - self._ours_bytes())
