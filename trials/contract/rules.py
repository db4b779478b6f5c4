"""The rules, each checked through PyTorch. Load the device before this module, which imports torch."""

from __future__ import annotations

import contextlib
import itertools
import random
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...allocators import Allocator
from ...devices.units import MIB, format_bytes
from ...devices.virtual import VirtualGPU
from ...probe.values.real_numbers import RealNumbers
from ...probe.values.stream_check import StreamCheck
from .requests import any_size, random_requests

_T = TypeVar("_T")
_LEAST_USABLE = 0.7  # of the cap, in blocks of one size


class Broken(AssertionError):
    """An allocator has broken a rule."""


@dataclass(frozen=True)
class Subject:
    allocator: Allocator  # started
    budget_bytes: int
    gpu: VirtualGPU | None  # with real numbers. None on a real card

    def computing(self) -> contextlib.AbstractContextManager[Any]:
        return RealNumbers() if self.gpu else contextlib.nullcontext()

    def checking_streams(self) -> StreamCheck:
        assert self.gpu
        return StreamCheck(self.gpu)


@dataclass(frozen=True)
class Rule:
    text: str
    exercise: Callable[[Subject], None]
    needs_virtual_gpu: bool = False

    def check(self, subject: Subject) -> None:
        """Raises if the allocator breaks it, or has counted memory as live that is not."""
        before = _settled_live_bytes(subject.allocator)
        self.exercise(subject)
        leaked = _settled_live_bytes(subject.allocator) - before
        _require(leaked == 0, f"live memory is off by {leaked:,} bytes once every block is freed")


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise Broken(fault)


def _take(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def _settled_live_bytes(allocator: Allocator) -> int:
    torch.cuda.synchronize()
    _take(1)  # frees that waited for another stream complete at the next request
    return allocator.stats().live_bytes


def _require_disjoint(tensors: Collection[Tensor]) -> None:
    spans = sorted((tensor.data_ptr(), tensor.nbytes) for tensor in tensors)
    for start, _ in spans:
        if start % 256:
            raise Broken(f"the block at {start:#x} is not aligned to 256 bytes")
    for (start, size), (following, _) in itertools.pairwise(spans):
        if start + size > following:
            raise Broken(f"the {size:,} bytes at {start:#x} overlap the block at {following:#x}")


def _random_blocks(subject: Subject) -> None:
    allocator, live = subject.allocator, {}
    for seed in range(4):
        live.clear()
        base = allocator.stats()
        allocator.reset_peak()
        total = peak = taken = 0
        for name, size in random_requests(seed, 1500):
            if size:
                live[name] = _take(size)
                total, taken = total + size, taken + 1
                _require_disjoint(live.values())
            else:
                total -= live.pop(name).nbytes
            peak = max(peak, total)
        stats = allocator.stats()
        counted = stats.live_bytes - base.live_bytes, stats.peak_live_bytes - base.live_bytes
        _require(counted == (total, peak), f"live and peak bytes are counted as {counted}, and are {total, peak}")
        _require(stats.allocations == (base.allocations or 0) + taken, "the count of allocations is wrong")
        _require(stats.peak_live_bytes <= stats.peak_reserved_bytes, "it reports less reserved than is live")


def _fill_the_cap(subject: Subject) -> None:
    allocator, cap = subject.allocator, subject.allocator.room.cap_bytes
    for size in (MIB // 2 + 1, 11 * MIB, 101 * MIB):
        live, before, said = [], allocator.stats().live_bytes, ""
        try:
            while len(live) * size < 2 * subject.budget_bytes:
                live.append(_take(size))
        except torch.OutOfMemoryError as error:
            said = str(error)
        held = before + len(live) * size
        served = f"it served {format_bytes(held)} in blocks of {size:,} bytes, under a cap of {format_bytes(cap)}"
        _require(_LEAST_USABLE * cap < held <= cap, served)
        oom = allocator.last_oom()
        is_recorded = oom is not None and oom.live_bytes == held and oom.requested_bytes >= size
        _require("CUDA out of memory" in said and is_recorded, f"its OOM is recorded as {oom}, with {held:,} live")
        _require(allocator.stats().peak_reserved_bytes <= cap < subject.budget_bytes, "it reserved more than its cap")
        if subject.gpu:  # a real card may have other users
            free, total = torch.cuda.mem_get_info()
            _require(total - free <= subject.budget_bytes, "it took more of the card than its budget")
        live.clear()
        try:
            _take(cap * 3 // 4)
        except torch.OutOfMemoryError:
            raise Broken("with every block freed, it cannot serve three quarters of its cap in one") from None


def _zero_bytes(subject: Subject) -> None:
    before = subject.allocator.stats()
    _require(_take(0).data_ptr() == 0 and subject.allocator.stats() == before, "an empty tensor took memory")


def _threads(_: Subject) -> None:
    def churn(seed: int) -> list[Tensor]:
        rng, live = random.Random(seed), []
        for _ in range(2000):
            live.append(_take(rng.randint(1, MIB)))
            if len(live) > 30:
                live.pop(rng.randrange(len(live)))
        return live

    with ThreadPoolExecutor(4) as pool:
        _require_disjoint([block for kept in pool.map(churn, range(4)) for block in kept])


def _require_value(block: Tensor, value: int) -> None:
    found = block.cpu().unique().tolist()
    _require(found == [value], f"a block that was filled with {value} holds {found[:5]}")


def _values(subject: Subject) -> None:
    rng, live = random.Random(0), []
    with subject.computing():
        for value in range(200):
            live.append((_take(rng.randint(1, 200_000)).fill_(value), value))
            if len(live) > 20:
                _require_value(*live.pop(rng.randrange(len(live))))


def _churn_when_short(allocator: Allocator, use: Callable[[int, int], _T]) -> Iterator[_T]:
    """Keeps the last 64 MiB of the cap full, so that an allocator that can move memory has to.

    Yields what `use` made of each size and turn, just before its block is freed.
    """
    torch.cuda.empty_cache()
    rng, live, turns, freed = random.Random(0), [], 100, 0
    ballast = _take(allocator.room.cap_bytes - allocator.stats().live_bytes - 64 * MIB)
    while turns:
        try:
            live.append(use(rng.choice([rng.randint(1, 9 * MIB), rng.randint(1, 4) * 2 * MIB]), turns))
            turns -= 1
        except torch.OutOfMemoryError:
            _require(bool(live), "with 64 MiB of its cap free, it cannot serve 9 MiB")
            for _ in range(rng.randint(1, len(live))):
                freed += 1
                yield live.pop(rng.randrange(len(live)))
    del ballast
    _require(freed > 50, "it served far more than the 64 MiB that were left of its cap")


def _values_when_short(subject: Subject) -> None:
    def mark(size: int, value: int) -> tuple[Tensor, int]:
        return _take(size)[:: MIB // 4].fill_(value), value

    with subject.computing():
        for block, value in _churn_when_short(subject.allocator, mark):
            _require_value(block, value)


def _streams(subject: Subject) -> None:
    for seed in range(3):
        rng, live = random.Random(seed), []
        streams = [torch.cuda.default_stream(), *(torch.cuda.Stream() for _ in range(3))]
        with subject.checking_streams():
            for _ in range(400):
                with torch.cuda.stream(rng.choice(streams)):
                    live.append(_take(any_size(rng)).fill_(1))
                    if len(live) > 12:
                        live.pop(rng.randrange(len(live)))
        _require_disjoint(live)


def _streams_when_short(subject: Subject) -> None:
    side = torch.cuda.Stream()

    def fill(size: int, turn: int) -> Tensor:
        block = _take(size)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side if turn % 2 else None):
            block.fill_(1)
        if turn % 2:
            block.record_stream(side)
        return block

    with subject.checking_streams():
        for _ in _churn_when_short(subject.allocator, fill):
            pass


def share_with_a_stream(subject: Subject, *, record: bool = True) -> None:
    side = torch.cuda.Stream()
    with subject.checking_streams():
        for _ in range(12):  # more than the cap in all, so the allocator must wait for the side stream too
            shared = _take(300 * MIB).fill_(1)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                shared.fill_(2)
            if record:
                shared.record_stream(side)
            del shared


RULES = (
    Rule("Live blocks are aligned, disjoint and counted exactly", _random_blocks),
    Rule("The cap is hard, and an OOM can be recovered from", _fill_the_cap),
    Rule("An empty tensor takes no memory", _zero_bytes),
    Rule("Threads get disjoint blocks", _threads),
    Rule("Values survive their neighbours", _values),
    Rule("Values survive when memory is short", _values_when_short),
    Rule("Memory freed on one stream is safe on another", _streams, needs_virtual_gpu=True),
    Rule("Streams stay ordered when memory is short", _streams_when_short, needs_virtual_gpu=True),
    Rule("A block waits for the streams of record_stream", share_with_a_stream, needs_virtual_gpu=True),
)
