"""What every allocator must do, through PyTorch."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import rig
import torch
from synthetic import any_size, random_requests

from alloclab.allocators import AllocatorError
from alloclab.devices.units import MIB
from alloclab.probe.values.stream_check import StreamRace

allocator = rig.allocator
needs_stream_check = pytest.mark.skipif(not rig.gpu, reason="the stream check runs on the virtual GPU")


def take(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def assert_disjoint(tensors):
    spans = sorted((tensor.data_ptr(), tensor.nbytes) for tensor in tensors)
    assert all(start % 256 == 0 for start, _ in spans)
    assert all(start + size <= following for (start, size), (following, _) in itertools.pairwise(spans))


@pytest.fixture(autouse=True)
def nothing_leaks():
    def settled_live_bytes():
        torch.cuda.synchronize()
        take(1)  # frees that waited for another stream complete at the next request
        return allocator.stats().live_bytes

    before = settled_live_bytes()
    yield
    assert settled_live_bytes() == before


@pytest.mark.parametrize("seed", range(4))
def test_live_blocks_are_aligned_disjoint_and_counted_exactly(seed):
    live, base = {}, allocator.stats()
    allocator.reset_peak()
    total = peak = taken = 0
    for name, size in random_requests(seed, 1500):
        if size:
            live[name] = take(size)
            total, taken = total + size, taken + 1
            assert_disjoint(live.values())
        else:
            total -= live.pop(name).nbytes
        peak = max(peak, total)
    stats = allocator.stats()
    assert (stats.live_bytes, stats.peak_live_bytes) == (base.live_bytes + total, base.live_bytes + peak)
    assert stats.allocations == base.allocations + taken
    assert stats.peak_live_bytes <= stats.peak_reserved_bytes


@pytest.mark.parametrize("size", [MIB // 2 + 1, 11 * MIB, 101 * MIB])
def test_the_cap_is_hard_and_an_oom_can_be_recovered_from(size):
    live, before = [], allocator.stats().live_bytes
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        while len(live) * size < 2 * rig.BUDGET_BYTES:
            live.append(take(size))
    oom, cap = allocator.last_oom(), allocator.room.cap_bytes
    assert allocator.stats().peak_reserved_bytes <= cap < rig.BUDGET_BYTES
    assert oom.live_bytes == before + len(live) * size > 0.7 * cap
    assert oom.requested_bytes >= size
    if rig.gpu:
        free, total = torch.cuda.mem_get_info()
        assert total - free <= rig.BUDGET_BYTES
    live.clear()
    assert take(cap * 3 // 4).nbytes  # the freed blocks have coalesced, or gone back to the device


def test_zero_bytes():
    before = allocator.stats()
    assert take(0).data_ptr() == 0
    assert allocator.stats() == before


def test_threads():
    def churn(seed):
        rng, live = random.Random(seed), []
        for _ in range(2000):
            live.append(take(rng.randint(1, MIB)))
            if len(live) > 30:
                live.pop(rng.randrange(len(live)))
        return live

    with ThreadPoolExecutor(4) as pool:
        assert_disjoint(list(itertools.chain.from_iterable(pool.map(churn, range(4)))))


def test_values_survive_their_neighbours():
    rng, live = random.Random(0), []
    with rig.computing():
        for value in range(200):
            live.append((take(rng.randint(1, 200_000)).fill_(value), value))
            if len(live) > 20:
                tensor, expected = live.pop(rng.randrange(len(live)))
                assert tensor.cpu().unique().tolist() == [expected]


def churn_in_little_room(use, count):
    """Keeps the last 64 MiB of the cap full, so that an allocator that can move memory has to.
    Yields what `use` made of each block, just before the block is freed."""
    torch.cuda.empty_cache()
    rng, live = random.Random(0), []
    ballast = take(allocator.room.cap_bytes - allocator.stats().live_bytes - 64 * MIB)
    while count:
        try:
            live.append(use(rng.choice([rng.randint(1, 9 * MIB), rng.randint(1, 4) * 2 * MIB]), count))
            count -= 1
        except torch.OutOfMemoryError:
            for _ in range(rng.randint(1, len(live))):
                yield live.pop(rng.randrange(len(live)))
    del ballast


def test_values_survive_when_memory_is_short():
    def mark(size, value):
        return take(size)[:: MIB // 4].fill_(value), value

    with rig.computing():
        marks = [(block.cpu().unique().tolist(), [value]) for block, value in churn_in_little_room(mark, 100)]
    assert len(marks) > 50
    assert all(found == expected for found, expected in marks)


@needs_stream_check
def test_streams_are_ordered_when_memory_is_short():
    side = torch.cuda.Stream()

    def fill(size, turn):
        block = take(size)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side if turn % 2 else None):
            block.fill_(1)
        if turn % 2:
            block.record_stream(side)
        return block

    with rig.stream_check():
        assert len([block.nbytes for block in churn_in_little_room(fill, 100)]) > 50


@needs_stream_check
@pytest.mark.parametrize("seed", range(3))
def test_memory_freed_on_one_stream_is_safe_on_another(seed):
    rng, live = random.Random(seed), []
    streams = [torch.cuda.default_stream(), *(torch.cuda.Stream() for _ in range(3))]
    with rig.stream_check():
        for _ in range(400):
            with torch.cuda.stream(rng.choice(streams)):
                live.append(take(any_size(rng)).fill_(1))
                if len(live) > 12:
                    live.pop(rng.randrange(len(live)))
    assert_disjoint(live)


@needs_stream_check
def test_record_stream_is_what_keeps_a_shared_tensor_safe():
    def share(record):
        side = torch.cuda.Stream()
        with rig.stream_check():
            for _ in range(12):  # more than the cap in all, so the allocator must wait for the side stream too
                shared = take(300 * MIB).fill_(1)
                side.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(side):
                    shared.fill_(2)
                if record:
                    shared.record_stream(side)
                del shared

    share(record=True)
    with pytest.raises(StreamRace):
        share(record=False)


def test_another_allocator_cannot_take_over_or_pass_for_active():
    other = rig.BACKENDS["expandable" if allocator.name == "caching" else "caching"]()
    with pytest.raises(AllocatorError, match="CUDA has already started"):
        other.start(allocator.device, rig.BUDGET_BYTES)
    with pytest.raises(AllocatorError, match="not the active allocator"):
        other._prove_active()
